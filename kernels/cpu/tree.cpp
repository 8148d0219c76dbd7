// Grows draft trees a level at a time. `kernels/ops/tree.py` describes the pool.
#include <cmath>
#include <numeric>

#include "pass_inputs.h"

namespace ad {
namespace {

struct Pool {
  const Tensor &tokens, &parents, &scores;

  explicit Pool(Args& args)
      : tokens(args.table("pool_tokens")), parents(args.table("pool_parents")), scores(args.matrix("pool_scores")) {
    require(tokens.cols() > 0, "the pool needs room for a root");
    require_shape(parents, "pool_parents", {tokens.rows(), tokens.cols()});
    require_shape(scores, "pool_scores", {tokens.rows(), tokens.cols()});
  }

  i64 size(i64 b) const {
    i64 size = 1;
    while (size < tokens.cols() && parents.ints(b)[size] >= 0) ++size;
    return size;
  }

  // Ties go to the earlier node, so a parent always comes before its child.
  void sort_best_first(i64 b, std::vector<i64>& nodes) const {
    const float* score = scores.floats(b);
    require(std::none_of(nodes.begin(), nodes.end(), [&](i64 node) { return std::isnan(score[node]); }),
            "a draft's score is NaN");
    std::stable_sort(nodes.begin(), nodes.end(), [&](i64 x, i64 y) { return score[x] > score[y]; });
  }

  // The best `count` drafts, in the pool's order.
  std::vector<i64> best(i64 b, i64 count) const {
    std::vector<i64> nodes(size(b) - 1);
    std::iota(nodes.begin(), nodes.end(), 1);
    sort_best_first(b, nodes);
    nodes.resize(std::clamp<i64>(count, 0, nodes.size()));
    std::sort(nodes.begin(), nodes.end());
    return nodes;
  }
};

}  // namespace

AD_KERNEL(plant_trees) {
  const Tensor& roots = args.indices("roots");
  const i64 batch = roots.rows(), pool_size = args.integer(), fed_size = args.integer();
  require(pool_size > 0 && fed_size > 0, "the pool needs room for a root");
  const Tensor& tokens = args.output().resize(DType::i64, batch, pool_size).fill<i64>(-1);
  args.output().resize(DType::i64, batch, pool_size).fill<i64>(-1);
  args.output().resize(DType::f32, batch, pool_size).fill(0.f);
  args.output().resize(DType::i64, batch, fed_size).fill<i64>(0);
  args.output().resize(DType::i64, batch, fed_size).fill<i64>(-1);
  for (i64 b = 0; b < batch; ++b) tokens.ints(b)[0] = *roots.ints(b);
}

AD_KERNEL(grow_trees) {
  const Pool pool(args);
  const Tensor &fed_nodes = args.table("fed_nodes"), &fed_parents = args.table("fed_parents"),
               &depths = args.indices("depths");
  const Tensor &limits = args.matrix("limits"), &ids = args.table("ids"), &logprobs = args.matrix("logprobs");
  const Spans spans(args.table("spans"));
  const Tensor& choices = args.table("choices");
  const i64 level = args.integer(), beam = args.integer(), keep = args.integer();
  const i64 block = args.integer(), batch = spans.size();
  require(pool.tokens.rows() == batch && depths.rows() == batch && fed_nodes.rows() == batch,
          "the pool needs one row per span");
  require_shape(fed_parents, "fed_parents", {batch, fed_nodes.cols()});
  require_shape(logprobs, "logprobs", {ids.rows(), ids.cols()});
  require_shape(limits, "limits", {batch, 2});
  require_shape(choices, "choices", {-1, 3});
  require(level >= 1 && (block == 0 || level <= block), "level is out of range");

  PassInputs pass;
  i64 first_row = 0;
  for (i64 b = 0; b < batch; ++b) {
    const Span span = spans[b];
    const i64 frontier = std::min(span.nodes(), span.rows), first_fed = span.nodes() - frontier;
    const i64 rows = block ? (*depths.ints(b) > 0) * block : frontier;
    require(first_row + rows <= ids.rows() && (rows || !frontier), "ids needs one row per node that grows");
    require(span.nodes() <= fed_nodes.cols(), "a tree has outgrown its pool");
    float* scores = pool.scores.floats(b);
    const float min_score = limits.floats(b)[0];
    const bool is_chain = limits.floats(b)[1] != 0;

    struct Child {
      i64 fed_parent, row;
    };
    std::vector<Child> children;
    std::vector<i64> growing;
    const i64 first_child = pool.size(b);
    for (i64 c = 0; c < choices.rows(); ++c) {
      const i64 position = choices.ints(c)[0], rank = choices.ints(c)[1], node = first_child + children.size();
      require(position >= 0 && rank >= 0 && rank < ids.cols(), "a choice is out of range");
      if (position >= frontier || (is_chain && rank > 0)) continue;
      const i64 row = first_row + (block ? level - 1 : position), parent = fed_nodes.ints(b)[first_fed + position];
      const float logprob = logprobs.floats(row)[rank];
      if (std::isnan(logprob)) scores[0] = NAN;
      if (ids.ints(row)[rank] < 0 || std::isnan(logprob)) continue;
      require(node < pool.tokens.cols() && parent >= 0 && parent < first_child, "a tree has outgrown its pool");
      pool.tokens.ints(b)[node] = ids.ints(row)[rank];
      pool.parents.ints(b)[node] = parent;
      scores[node] = (parent ? scores[parent] : 0) + std::min(logprob, 0.f);
      children.push_back({first_fed + position, row});
      if (choices.ints(c)[2] && level < *depths.ints(b) && scores[node] >= min_score) growing.push_back(node);
    }
    if (beam > 0) {
      // A child scores no more than its parent, so it can make the final cut only if its parent leaves room.
      const std::vector<i64> hopeful = pool.best(b, keep - 1);
      std::erase_if(growing, [&](i64 node) { return !std::binary_search(hopeful.begin(), hopeful.end(), node); });
      pool.sort_best_first(b, growing);
      growing.resize(std::min<i64>(beam, growing.size()));
    }

    pass.open_span(span.end(), span.tree_start);
    i64 fed = span.nodes();
    for (const i64 node : growing) {
      require(fed < fed_nodes.cols(), "a tree has outgrown its pool");
      fed_nodes.ints(b)[fed] = node;
      fed_parents.ints(b)[fed++] = children[node - first_child].fed_parent;
      pass.add(pool.tokens.ints(b)[node], span.tree_start + level, children[node - first_child].row);
    }
    first_row += rows;
  }
  require(first_row == ids.rows(), "ids needs one row per node that grows");
  pass.write_to(args);
}

AD_KERNEL(select_trees) {
  const Pool pool(args);
  const i64 keep = args.integer(), batch = pool.tokens.rows();
  require(keep >= 0, "keep cannot be negative");
  const Tensor& tokens = args.output().resize(DType::i64, batch, keep + 1).fill<i64>(-1);
  const Tensor& parents = args.output().resize(DType::i64, batch, keep + 1).fill<i64>(-1);
  const Tensor& scores = args.output().resize(DType::f32, batch, keep + 1).fill(0.f);
  for (i64 b = 0; b < batch; ++b) {
    std::vector<i64> kept = pool.best(b, keep);
    kept.insert(kept.begin(), 0);
    for (i64 i = 0; i < std::ssize(kept); ++i) {
      tokens.ints(b)[i] = pool.tokens.ints(b)[kept[i]];
      scores.floats(b)[i] = pool.scores.floats(b)[kept[i]];
      if (i == 0) continue;
      parents.ints(b)[i] = std::find(kept.begin(), kept.begin() + i, pool.parents.ints(b)[kept[i]]) - kept.begin();
      require(parents.ints(b)[i] < i, "a node must follow its parent, and score no more than it");
    }
  }
}

}  // namespace ad
