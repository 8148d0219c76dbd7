// Places the nodes of a drafter that attends to its target's KV cache; see kernels/ops/shared_cache.py.
#include "program.h"
#include "spans.h"

namespace ad {

AD_KERNEL(pin_drafts) {
  const Spans spans(args.table("spans"));
  const i64 count = args.indices("logit_rows").rows();
  const auto nodes_of = [&](i64 b) { return std::min(spans[b].nodes(), spans[b].rows); };
  i64 nodes = 0;
  for (i64 b = 0; b < spans.size(); ++b) nodes += nodes_of(b);
  require(nodes == count, "logit_rows needs a row for each tree node");
  const Tensor& pins = args.output().resize(DType::i64, count, 4);
  const Tensor& requests = args.output().resize(DType::i64, count);
  const Tensor& positions = args.output().resize(DType::i64, count);
  for (i64 b = 0, row = 0; b < spans.size(); ++b) {
    const i64 root = spans[b].tree_start;
    for (const i64 end = row + nodes_of(b); row < end; ++row) {
      std::ranges::copy(std::initializer_list<i64>{row, 1, root, root + 1}, pins.ints(row));
      *requests.ints(row) = b;
      *positions.ints(row) = root + 1;
    }
  }
}

}  // namespace ad
