// Accepting a path through each request's tree, and keeping that path in the cache.
#include "kv_cache.h"

namespace ad {

AD_KERNEL(accept_tree) {
  const Tensor &tokens = args.indices("tokens"), &chosen = args.indices("chosen");
  const Spans spans(args.table("spans"));
  const Tensor& parents = args.table("parents");
  spans.check_trees(parents);
  require(tokens.rows() == spans.rows(), "tokens needs the rows that spans describes");
  Tensor &paths = args.output(), &new_tokens = args.output();
  for (Tensor* out : {&paths, &new_tokens}) {
    out->resize(DType::i64, spans.size(), parents.cols());
    out->fill<i64>(-1);
  }
  i64 offset = 0;
  for (i64 b = 0; b < spans.size(); ++b) {
    const Span span = spans[b];
    const i64 nodes = span.nodes();
    require(nodes <= span.rows, "a tree must be verified whole");
    require(offset + nodes <= chosen.rows(), "chosen needs one entry per tree node");
    for (i64 node = 0, current = -1, depth = 0; node < nodes; ++node) {
      if (parents.ints(b)[node] != current) continue;
      if (node && *tokens.ints(span.row_of(span.tree_start + node)) != *chosen.ints(offset + current)) continue;
      paths.ints(b)[depth] = current = node;
      new_tokens.ints(b)[depth++] = *chosen.ints(offset + node);
    }
    offset += nodes;
  }
  require(offset == chosen.rows(), "chosen needs one entry per tree node");
}

AD_KERNEL(commit_path) {
  const Tensor &keys = args.tensor(), &values = args.tensor(), &paths = args.table("paths");
  const Spans spans(args.table("spans"));
  const Tensor& pages = args.table("pages");
  const KvCache cache(keys, values, pages, args.integer(), spans);
  require(paths.rows() == spans.size(), "paths needs one row per span");
  with_float_type(keys.dtype, [&]<class T>(T*) {
    for (i64 b = 0; b < spans.size(); ++b) {
      const Span span = spans[b];
      for (i64 depth = 0, length = path_length(paths, b, span); depth < length; ++depth) {
        const i64 node = paths.ints(b)[depth];
        if (node == depth) continue;
        const i64 from = cache.slot(b, span.tree_start + node), to = cache.slot(b, span.tree_start + depth);
        for (i64 head = 0; head < cache.heads(); ++head) {
          for (i64 d = 0; d < cache.key_dim(); ++d) cache.key<T>(head, to)[d * kLanes] = cache.key<T>(head, from)[d * kLanes];
          std::copy_n(cache.value<T>(head, from), cache.value_stride(), cache.value<T>(head, to));
        }
      }
    }
  });
}

}  // namespace ad
