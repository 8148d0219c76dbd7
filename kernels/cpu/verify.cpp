// Converts between a packed batch and the padded tables that the acceptance ops work on.
#include "spans.h"

namespace ad {

AD_KERNEL(unpack_trees) {
  const Tensor &tokens = args.indices("tokens"), &chosen = args.indices("chosen");
  const Spans spans(args.table("spans"));
  const Tensor& parents = args.table("parents");
  spans.check_trees(parents);
  require(tokens.rows() == spans.rows(), "tokens needs the rows that spans describes");
  const i64 batch = spans.size(), width = parents.cols();
  args.output().resize(DType::i64, batch * width).fill<i64>(-1);
  args.output().resize(DType::i64, batch, width).fill<i64>(-1);
  args.output().resize(DType::i64, batch).fill<i64>(0);
  const Tensor& candidates = args.output().resize(DType::i64, batch, width).fill<i64>(-1);
  const Tensor& target_predict = args.output().resize(DType::i64, batch, width).fill<i64>(-1);
  i64 offset = 0;
  for (i64 b = 0; b < batch; ++b) {
    const Span span = spans[b];
    const i64 nodes = span.nodes();
    require(nodes <= span.rows, "a tree must be verified whole");
    require(offset + nodes <= chosen.rows(), "chosen needs one entry per tree node");
    if (nodes) std::copy_n(tokens.ints(span.row_of(span.tree_start)), nodes, candidates.ints(b));
    std::copy_n(chosen.ints(offset), nodes, target_predict.ints(b));
    offset += nodes;
  }
  require(offset == chosen.rows(), "chosen needs one entry per tree node");
}

AD_KERNEL(accepted_paths) {
  const Tensor &predicts = args.indices("predicts"), &slots = args.table("accept_index");
  const Spans spans(args.table("spans"));
  const i64 batch = spans.size(), width = slots.cols();
  require(slots.rows() == batch && predicts.rows() == batch * width,
          "predicts and accept_index need one entry per padded node");
  const Tensor& paths = args.output().resize(DType::i64, batch, width).fill<i64>(-1);
  const Tensor& new_tokens = args.output().resize(DType::i64, batch, width).fill<i64>(-1);
  for (i64 b = 0; b < batch; ++b) {
    for (i64 depth = 0, length = spans[b].nodes() ? used_length(slots, b) : 0; depth < length; ++depth) {
      const i64 slot = slots.ints(b)[depth];
      require(slot / width == b, "accept_index holds another request's slot");
      paths.ints(b)[depth] = slot % width;
      new_tokens.ints(b)[depth] = *predicts.ints(slot);
    }
  }
}

}  // namespace ad
