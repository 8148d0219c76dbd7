// The ops of the suffix index.
#include "suffix.h"

namespace ad {

using suffix::Index;

AD_KERNEL(index_suffixes) {
  const Index index(args.tensor(), "index");
  const Tensor& tokens = args.indices("tokens");
  for (i64 i = 0; i < tokens.rows(); ++i) require(*tokens.ints(i) < INT32_MAX, "a token is out of range");
  for (i64 i = 0; i < tokens.rows(); ++i) index.append(*tokens.ints(i));
}

AD_KERNEL(draft_suffixes) {
  const Index request(args.tensor(), "request"), shared(args.tensor(), "shared");
  const Tensor& limits = args.indices("limits");
  const i64 shortest = args.integer(), longest = args.integer();
  require_shape(limits, "limits", {3});
  require(shortest >= 1 && shortest <= longest && longest <= 1024,
          "shortest and longest must rise from 1 to at most 1024");
  const i64 drafts = *limits.ints(0), depth = *limits.ints(1), is_chain = *limits.ints(2);
  require(drafts <= 1024, "a tree holds at most 1024 drafts");

  const auto tree = suffix::likeliest_tree(request, &shared, {drafts, depth, is_chain, shortest, longest});
  const Tensor &tokens = args.output().resize(DType::i64, tree.size()),
               &parents = args.output().resize(DType::i64, tree.size());
  const Tensor& chances = args.output().resize(DType::f32, tree.size());
  for (i64 node = 0; node < std::ssize(tree); ++node) {
    const suffix::Offer& offer = tree[node];
    *tokens.ints(node) = offer.token, *parents.ints(node) = offer.parent, *chances.floats(node) = offer.chance;
  }
}

}  // namespace ad
