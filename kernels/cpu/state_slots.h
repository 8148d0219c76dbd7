// Where each sequence's recurrent state and the inputs of its draft nodes lie; see kernels/ops/recurrent.py.
#pragma once

#include <vector>

#include "spans.h"

namespace ad {

// The rows of a span that advance its state: those up to the root.
inline i64 committed_rows(const Span& span) {
  return std::clamp<i64>(span.tree_start + 1 - span.first_index, 0, span.rows);
}

// The arguments that the ops with a state share. All are checked before anything is written.
class StateSlots {
 public:
  const Tensor &states, &drafts;
  const Spans spans;
  const Tensor& trees;  // The parents in a pass, and the accepted paths in a commit.

  static StateSlots of_pass(Args& args) {
    const Tensor &states = args.tensor(), &drafts = args.matrix("drafts"), &spans = args.table("spans"),
                 &parents = args.table("parents"), &slots = args.table("slots");
    const i64 page_size = args.integer(), grows = args.integer();
    StateSlots made(states, drafts, spans, parents, slots, page_size, grows ? parents.cols() : 0);
    made.spans.check_trees(parents);
    for (i64 b = 0; b < made.spans.size(); ++b)
      require(grows || !made.spans[b].rows || committed_rows(made.spans[b]), "a tree must start at its root");
    return made;
  }

  static StateSlots of_commit(Args& args) {
    const Tensor &states = args.tensor(), &drafts = args.matrix("drafts"), &paths = args.table("paths"),
                 &spans = args.table("spans"), &slots = args.table("slots");
    StateSlots made(states, drafts, spans, paths, slots, args.integer(), 0);
    require(paths.rows() == spans.rows(), "paths needs one row per span");
    for (i64 b = 0; b < made.spans.size(); ++b) path_length(paths, b, made.spans[b]);
    return made;
  }

  // The state that a pass starts from, or null for zeros.
  const float* source(i64 b) const { return committed_rows(spans[b]) ? slot(slots_.ints(b)[kSource]) : own_slot(b); }
  float* own_slot(i64 b) const { return slot(slots_.ints(b)[kOwn]); }

  // Where to save the state after `length` tokens, or null.
  float* checkpoint(i64 b, i64 length) const {
    const i64 column = kFirstCheckpoint + length / page_size_ - 1;
    return length % page_size_ || column >= slots_.cols() ? nullptr : slot(slots_.ints(b)[column]);
  }

  float* draft(i64 b, i64 node) const { return drafts.floats(first_drafts_[b] + node); }

 private:
  enum Column { kSource, kOwn, kFirstCheckpoint };

  StateSlots(const Tensor& states, const Tensor& drafts, const Tensor& spans, const Tensor& trees, const Tensor& slots,
             i64 page_size, i64 tree_stride)
      : states(states), drafts(drafts), spans(spans), trees(trees), slots_(slots), page_size_(page_size) {
    require(states.dtype == DType::f32, "states must be float32");
    require(page_size > 0, "page_size must be positive");
    require(slots.rows() == spans.rows() && slots.cols() >= kFirstCheckpoint,
            "slots needs a source and an own slot for each span");
    for (i64 b = 0, first = 0; b < spans.rows(); ++b) {
      const Span span = this->spans[b];
      first_drafts_.push_back(first);
      require(span.nodes() <= 1 || first + span.nodes() <= drafts.rows(), "drafts has too few rows for the trees");
      first += tree_stride ? tree_stride : span.nodes();
      if (!span.rows) continue;
      const i64* row = slots.ints(b);
      const auto is_slot = [&](i64 slot) { return slot >= -1 && slot < states.rows(); };
      const i64 first_column = std::min(kFirstCheckpoint + span.first_index / page_size, slots.cols());
      const i64 end_column = std::min(kFirstCheckpoint + span.end() / page_size, slots.cols());
      require(is_slot(row[kSource]) && is_slot(row[kOwn]) && row[kOwn] >= 0 &&
                  std::all_of(row + first_column, row + end_column, is_slot),
              "a state slot is out of range");
    }
  }

  float* slot(i64 index) const { return index < 0 ? nullptr : states.floats(index); }

  const Tensor& slots_;
  const i64 page_size_;
  std::vector<i64> first_drafts_;
};

}  // namespace ad
