// Builds a drafter's inputs, pass after pass, and the tree that it proposes.
#include <vector>

#include "logits.h"
#include "spans.h"

namespace ad {
namespace {

// The inputs of one pass of the drafter, gathered a request at a time.
class PassInputs {
 public:
  void open_span(i64 first_index, i64 tree_start) {
    spans_.insert(spans_.end(), {static_cast<i64>(tokens_.size()), 0, first_index, tree_start});
  }

  void add(i64 token, i64 position) {
    i64* span = &spans_[spans_.size() - 4];
    if (span[2] + span[1]++ >= span[3]) logit_rows_.push_back(tokens_.size());
    tokens_.push_back(token);
    positions_.push_back(position);
  }

  void write_to(Args& args) const {
    for (const std::vector<i64>* values : {&tokens_, &positions_, &spans_, &logit_rows_}) {
      Tensor& out = args.output();
      if (values == &spans_) out.resize(DType::i64, values->size() / 4, 4);
      else out.resize(DType::i64, values->size());
      std::copy(values->begin(), values->end(), out.ints());
    }
  }

 private:
  std::vector<i64> tokens_, positions_, spans_, logit_rows_;
};

}  // namespace

AD_KERNEL(begin_draft) {
  const Tensor& tokens = args.indices("tokens");
  const Spans spans(args.table("spans"));
  const Tensor &paths = args.table("paths"), &new_tokens = args.table("new_tokens"), &plans = args.table("plans");
  const i64 vocab_size = args.integer(), max_depth = args.integer(), batch = spans.size();
  require(tokens.rows() == spans.rows(), "tokens needs the rows that spans describes");
  require(paths.rows() == batch && new_tokens.rows() == batch && new_tokens.cols() == paths.cols() && plans.rows() == batch && plans.cols() == 3,
          "paths, new_tokens and plans need one row per span");
  require(max_depth >= 0, "max_depth cannot be negative");
  Tensor &tree_tokens = args.output(), &tree_parents = args.output(), &tree_scores = args.output(), &depths = args.output();
  tree_tokens.resize(DType::i64, batch, max_depth + 1);
  tree_parents.resize(DType::i64, batch, max_depth + 1);
  tree_scores.resize(DType::f32, batch, max_depth + 1);
  depths.resize(DType::i64, batch);
  tree_tokens.fill<i64>(-1);
  tree_parents.fill<i64>(-1);
  tree_scores.fill(0.f);

  PassInputs pass;
  for (i64 b = 0; b < batch; ++b) {
    const Span span = spans[b];
    const i64 accepted = path_length(paths, b, span), cached = plans.ints(b)[0], limit = plans.ints(b)[2];
    // The request's tokens, from the span's start: its rows up to the old root, then the new ones.
    const i64 known = accepted ? span.tree_start + 1 : span.end(), length = known + accepted;
    const i64 depth = *depths.ints(b) = std::max<i64>(std::min({plans.ints(b)[1], max_depth, limit - length}), 0);
    if (accepted) tree_tokens.ints(b)[0] = new_tokens.ints(b)[accepted - 1];
    pass.open_span(cached, accepted ? length - 1 : length);
    if (depth == 0) continue;
    require(cached >= span.first_index && cached <= known, "the drafter's cache must end within the span");
    for (i64 index = cached; index < length; ++index) {
      const i64 token = index < known ? *tokens.ints(span.row_of(index)) : new_tokens.ints(b)[index - known];
      pass.add(token >= 0 && token < vocab_size ? token : 0, index);
    }
  }
  pass.write_to(args);
}

AD_KERNEL(extend_chain) {
  Tensor &tree_tokens = args.table("tree_tokens"), &tree_parents = args.table("tree_parents"), &tree_scores = args.matrix("tree_scores");
  const Tensor &depths = args.indices("depths"), &logits = args.matrix("logits");
  const Spans spans(args.table("spans"));
  const float min_score = args.real();
  for (const Tensor* tree : {&tree_tokens, &tree_parents, &tree_scores})
    require(tree->rows() == spans.size() && tree->cols() == tree_tokens.cols(), "the tree needs one row per span");
  require(depths.rows() == spans.size(), "depths needs one entry per span");

  PassInputs pass;
  i64 row = 0;
  for (i64 b = 0; b < spans.size(); ++b) {
    const Span span = spans[b];
    const i64 node = span.nodes();
    pass.open_span(span.end(), span.tree_start);
    if (node == 0) continue;
    require(row < logits.rows(), "logits needs one row per growing chain");
    require(node < tree_tokens.cols(), "a chain has outgrown its tree");
    const float* values = logits.floats(row++);
    const i64 token = best_index(values, logits.cols());
    const float score = token < 0 ? NAN : tree_scores.floats(b)[node - 1] - log_total(values, logits.cols(), values[token]);
    tree_tokens.ints(b)[node] = token;
    tree_parents.ints(b)[node] = node - 1;
    tree_scores.floats(b)[node] = score;
    if (node < *depths.ints(b) && score >= min_score) pass.add(token, span.end());
  }
  require(row == logits.rows(), "logits needs one row per growing chain");
  pass.write_to(args);
}

}  // namespace ad
