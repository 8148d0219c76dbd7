// The inputs of one pass of a drafter, gathered a request at a time.
#pragma once

#include <vector>

#include "spans.h"

namespace ad {

class PassInputs {
 public:
  void open_span(i64 first_index, i64 tree_start) {
    spans_.insert(spans_.end(), {static_cast<i64>(tokens_.size()), 0, first_index, tree_start});
  }

  // `source` is the row of the previous pass whose state this row goes on from.
  void add(i64 token, i64 position, i64 source) {
    i64* span = &spans_[spans_.size() - 4];
    if (span[2] + span[1]++ >= span[3]) logit_rows_.push_back(tokens_.size());
    tokens_.push_back(token);
    positions_.push_back(position);
    sources_.push_back(source);
  }

  void write_to(Args& args) const {
    for (const std::vector<i64>* values : {&tokens_, &positions_, &spans_, &logit_rows_, &sources_}) {
      Tensor& out = args.output();
      if (values == &spans_)
        out.resize(DType::i64, values->size() / 4, 4);
      else
        out.resize(DType::i64, values->size());
      std::copy(values->begin(), values->end(), out.ints());
    }
  }

 private:
  std::vector<i64> tokens_, positions_, spans_, logit_rows_, sources_;
};

}  // namespace ad
