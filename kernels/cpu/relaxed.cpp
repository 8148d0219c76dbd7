// The acceptance rules that a request asks for by name.
#include <numeric>
#include <vector>

#include "sampling.h"

namespace ad {
namespace {

// The arguments `chosen`, `logits` and `rows`: trees side by side, each node after its parent.
struct Trees {
  const Tensor &chosen, &logits;
  Records<Row> rows;

  explicit Trees(Args& args) : chosen(args.indices("chosen")), logits(args.matrix("logits")), rows(args, "rows") {
    require(chosen.rows() == rows.size() && logits.rows() == rows.size(),
            "chosen, logits and rows need one entry per node");
    for (i64 r = 0; r < rows.size(); ++r) {
      const Row row = rows[r];
      require(row.parent >= -1 && row.parent < r, "a node's parent must be an earlier node");
      require(choice(r) < logits.cols() && (row.parent < 0 || (row.token >= 0 && row.token < logits.cols())),
              "a token lies outside the vocabulary");
    }
  }

  i64& choice(i64 node) const { return *chosen.ints(node); }

  // For -1, the roots.
  std::vector<i64> children(i64 node) const {
    std::vector<i64> found;
    for (i64 r = node + 1; r < rows.size() && (node < 0 || rows[r].parent >= 0); ++r)
      if (rows[r].parent == node) found.push_back(r);
    return found;
  }
};

void softmax(const float* logits, i64 n, float peak, float temperature, std::vector<float>& out) {
  out.resize(n);
  const float total = weigh(logits, n, peak, -INFINITY, temperature, out.data());
  for (float& weight : out) weight /= total;
}

i64 draw(const std::vector<float>& weights, double coin) {
  const double goal = coin * std::accumulate(weights.begin(), weights.end(), 0.0);
  i64 token = 0;
  for (double running = weights[0]; running < goal && token + 1 < std::ssize(weights);) running += weights[++token];
  return token;
}

// For each request, how many before it are under the ratio test; then how many are in all.
std::vector<i64> count_tested(const Records<Settings>& settings) {
  std::vector<i64> before{0};
  for (i64 b = 0; b < settings.size(); ++b) before.push_back(before.back() + (settings[b].rule == kRatioTest));
  return before;
}

}  // namespace

AD_KERNEL(relax_asd) {
  struct Limits {
    float budget, ratio, mismatches;
  };
  constexpr double kSlack = 1e-9;
  const Trees trees(args);
  const Records<Limits, float> all_limits(args, "limits");
  const Tensor& regrets = args.output().resize(DType::f32, trees.rows.size()).fill(0.f);
  for (i64 node : trees.children(-1)) {
    Limits limits = all_limits[trees.rows[node].request];
    for (double budget = limits.budget; node >= 0 && limits.mismatches >= 1 && trees.choice(node) >= 0;) {
      const float* x = trees.logits.floats(node);
      i64 next = -1;
      float least = INFINITY;
      for (const i64 child : trees.children(node)) {
        const Row row = trees.rows[child];
        const float cost = row.token == trees.choice(node) ? -1 : x[trees.choice(node)] - x[row.token];
        if (cost < least && (cost < 0 || cost <= std::min(budget + kSlack, double{limits.ratio} * row.reach)))
          next = child, least = cost;
      }
      if (next >= 0 && least >= 0) {
        trees.choice(node) = trees.rows[next].token;
        *regrets.floats(node) = least;
        budget -= least;
        --limits.mismatches;
      }
      node = next;
    }
  }
}

AD_KERNEL(relax_sampled) {
  const Trees trees(args);
  const Requests requests(args, trees.rows);
  const Tensor& draft_probs = args.matrix("draft_probs");
  const i64 n = trees.logits.cols();
  std::vector<i64> tested(trees.rows.size() + 1);  // The rows of draft_probs that come before each node's.
  for (i64 r = 0; r < trees.rows.size(); ++r)
    tested[r + 1] =
        tested[r] + (trees.rows[r].parent >= 0 && requests.settings[trees.rows[r].request].rule == kRatioTest);
  if (tested.back()) require_shape(draft_probs, "draft_probs", {tested.back(), n});

  std::vector<float> p, left;
  for (i64 node : trees.children(-1)) {
    const i64 request = trees.rows[node].request, rule = requests.settings[request].rule;
    const Factors factors = requests.factors[request];
    while (rule != kExact && node >= 0 && trees.choice(node) >= 0) {
      const float* x = trees.logits.floats(node);
      softmax(x, n, x[trees.choice(node)], factors.temperature, p);
      const auto [coin, last_coin] = requests.noise(trees.rows[node]).coins();
      i64 next = -1;
      double total = 0;
      for (const i64 child : trees.children(node)) {
        require(trees.rows[child].request == request, "a node must belong to its parent's request");
        const i64 token = trees.rows[child].token;
        const float* q = rule == kRatioTest ? draft_probs.floats(tested[child]) : nullptr;
        total += p[token];
        if (p[token] > 0 && (q ? coin * q[token] < p[token]
                               : coin * factors.threshold_acc <= total || p[token] >= factors.threshold_single)) {
          next = child;
          break;
        }
        left = p;
        if (q)
          std::transform(p.begin(), p.end(), q, left.begin(), [](float a, float b) { return std::max(a - b, 0.f); });
        else
          left[token] = 0;
        if (largest(left.data(), n) > 0) p.swap(left);  // Only rounding can leave nothing.
      }
      trees.choice(node) = next >= 0 ? trees.rows[next].token : draw(p, last_coin);
      node = next;
    }
  }
}

AD_KERNEL(blank_draft_probs) {
  const i64 tested = count_tested(Records<Settings>(args, "settings")).back(), depth = args.integer(),
            vocab_size = args.integer();
  require(depth >= 0, "depth cannot be negative");
  args.output().resize(DType::f32, tested * depth, vocab_size).fill(0.f);
}

AD_KERNEL(record_draft_probs) {
  const Tensor &kept = args.matrix("draft_probs"), &logits = args.matrix("logits");
  const Records<Row> rows(args, "rows");
  const Requests requests(args, rows);
  const i64 n = logits.cols(), *token_map = optional_ids(args, "token_map", n), depth = args.integer();
  const std::vector<i64> before = count_tested(requests.settings);
  require(rows.size() == logits.rows(), "rows needs one entry per row of logits");
  require(kept.rows() == before.back() * depth, "draft_probs needs depth rows for each request under the ratio test");
  std::vector<float> q;
  for (i64 r = 0; r < rows.size(); ++r) {
    const Row row = rows[r];
    if (requests.settings[row.request].rule != kRatioTest || row.depth < 0 || row.depth >= depth) continue;
    const i64 best = best_index(logits.floats(r), n);
    if (best < 0) continue;
    softmax(logits.floats(r), n, logits.floats(r)[best], requests.factors[row.request].temperature, q);
    for (i64 i = 0; i < n; ++i) {
      const i64 token = token_map ? token_map[i] : i;
      require(token < kept.cols(), "a token lies outside the vocabulary");
      if (token >= 0) kept.floats(before[row.request] * depth + row.depth)[token] += q[i];
    }
  }
}

}  // namespace ad
