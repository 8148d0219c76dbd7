#include "logits.h"

#include <numeric>
#include <span>

#include "pool.h"

namespace ad {

i64 best_index(const float* logits, i64 n) {
  Vec best = splat(-INFINITY), poison{};
  for (i64 i = 0; i < n; i += kLanes) {
    const Vec values = load(logits + i, n - i, -INFINITY);
    best = max(best, values);
    poison = poison + max(min(values, Vec{}), Vec{});  // Zero unless a value is NaN.
  }
  const float peak = largest(best);
  if (!std::isfinite(peak + sum(poison))) return -1;
  return std::find(logits, logits + n, peak) - logits;
}

float log_total(const float* logits, i64 n, float peak) {
  Vec total{};
  for (i64 i = 0; i < n; i += kLanes) total = total + exp(load(logits + i, n - i, -INFINITY) - splat(peak));
  return static_cast<float>(std::log(static_cast<double>(sum(total))));
}

// Few entries beat the worst of the best so far, so whole stretches are passed over on their maximum alone.
static void find_best(const float* row, i64 n, std::span<i64> top) {
  constexpr i64 kStretch = 8 * kLanes;
  const auto better = [&](i64 a, i64 b) { return row[a] > row[b] || (row[a] == row[b] && a < b); };
  std::iota(top.begin(), top.end(), 0);
  std::ranges::make_heap(top, better);
  for (i64 start = top.size(); start < n; start += kStretch) {
    const i64 end = std::min(start + kStretch, n);
    if (largest(row + start, end - start) <= row[top[0]]) continue;
    for (i64 i = start; i < end; ++i) {
      if (row[i] <= row[top[0]]) continue;
      std::ranges::pop_heap(top, better);
      top.back() = i;
      std::ranges::push_heap(top, better);
    }
  }
  std::ranges::sort_heap(top, better);
}

// Writes the `count` best entries and their log-probabilities, or their logits. Returns false, with nothing written, as
// best_index fails.
static bool rank(const float* row, i64 n, i64 count, i64* top, float* logprobs, bool as_logits = false) {
  if ((top[0] = best_index(row, n)) < 0) return false;
  if (count > 1) find_best(row, n, std::span(top, count));
  const float peak = as_logits ? 0 : row[top[0]], offset = as_logits ? 0 : log_total(row, n, peak);
  for (i64 i = 0; i < count; ++i) logprobs[i] = row[top[i]] - peak - offset;
  return true;
}

AD_KERNEL(argmax) {
  const Tensor& logits = args.matrix("logits");
  Tensor& out = args.output();
  out.resize(DType::i64, logits.rows());
  parallel_for(logits.rows(), logits.rows() * logits.cols(),
               [&](i64 r) { *out.ints(r) = best_index(logits.floats(r), logits.cols()); });
}

AD_KERNEL(top_logprobs) {
  const Tensor &logits = args.matrix("logits"), &counts = args.indices("counts");
  const i64 n = logits.cols(), as_logits = args.integer();
  require(counts.rows() == logits.rows(), "counts needs one entry per row of logits");
  i64 width = 0;
  for (i64 r = 0; r < counts.rows(); ++r) {
    require(*counts.ints(r) >= 0 && *counts.ints(r) <= n, "a count is out of range");
    width = std::max(width, *counts.ints(r));
  }
  Tensor &ids = args.output(), &logprobs = args.output();
  ids.resize(DType::i64, logits.rows(), width);
  logprobs.resize(DType::f32, logits.rows(), width);
  ids.fill<i64>(-1);
  logprobs.fill(-INFINITY);
  parallel_for(logits.rows(), width * logits.rows() * n, [&](i64 r) {
    if (*counts.ints(r)) rank(logits.floats(r), n, *counts.ints(r), ids.ints(r), logprobs.floats(r), as_logits);
  });
}

AD_KERNEL(token_logprobs) {
  const Tensor &logits = args.matrix("logits"), &counts = args.indices("counts"), &chosen = args.indices("chosen"),
               &given = args.indices("given");
  const i64 n = logits.cols(), rows = logits.rows(), as_logits = args.integer();
  require(counts.rows() == rows && chosen.rows() + given.rows() == rows,
          "counts and the tokens need one entry per row of logits");
  const Tensor& logprobs = args.output().resize(DType::f32, rows).fill(-INFINITY);
  const Tensor& ranks = args.output().resize(DType::i64, rows).fill<i64>(0);
  parallel_for(rows, std::count_if(counts.ints(), counts.ints(rows), [](i64 count) { return count > 0; }) * n,
               [&](i64 r) {
                 const float* row = logits.floats(r);
                 const i64 token = r < chosen.rows() ? *chosen.ints(r) : *given.ints(r - chosen.rows());
                 const i64 best = *counts.ints(r) > 0 && token >= 0 && token < n ? best_index(row, n) : -1;
                 if (best < 0) return;
                 const float logit = row[token];
                 *logprobs.floats(r) = as_logits ? logit : logit - row[best] - log_total(row, n, row[best]);
                 *ranks.ints(r) = std::count_if(row, row + token + 1, [=](float x) { return x >= logit; }) +
                                  std::count_if(row + token, row + n, [=](float x) { return x > logit; });
               });
}

AD_KERNEL(rank_drafts) {
  const Tensor &logits = args.matrix("logits"), *token_map = args.optional("token_map", DType::i64, 1);
  const i64 width = args.integer(), n = logits.cols(), count = std::min(width, n);
  require(count > 0, "count and the vocabulary must be positive");
  require(!token_map || token_map->rows() == n, "token_map needs one entry per column of logits");
  const Tensor& ids = args.output().resize(DType::i64, logits.rows(), width).fill<i64>(-1);
  const Tensor& logprobs = args.output().resize(DType::f32, logits.rows(), width).fill(-INFINITY);
  parallel_for(logits.rows(), logits.rows() * n, [&](i64 r) {
    i64* top = ids.ints(r);
    if (!rank(logits.floats(r), n, count, top, logprobs.floats(r)))
      std::fill_n(logprobs.floats(r), width, NAN);
    else
      std::transform(top, top + count, top, [&](i64 id) {
        return logits.floats(r)[id] == -INFINITY ? -1 : token_map ? *token_map->ints(id) : id;
      });
  });
}

}  // namespace ad
