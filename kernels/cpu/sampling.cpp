// From logits to what a request draws from. A row's result depends on nothing but the row and its request.
#include "sampling.h"

#include <cfloat>
#include <span>
#include <vector>

#include "pool.h"
#include "spans.h"

namespace ad {
namespace {

// One row of logits, addressed by the target's token ids.
struct Logits {
  float* x;
  i64 n;
  const Tensor* columns;

  i64 column(i64 token) const {
    if (token < 0 || token >= (columns ? columns->rows() : n)) return -1;
    const i64 found = columns ? *columns->ints(token) : token;
    return found < n ? found : -1;
  }
};

void keep_allowed(const Logits& row, const uint32_t* mask) {
  for (i64 i = 0; i < row.n; ++i) row.x[i] = mask[i / 32] >> i % 32 & 1 ? row.x[i] : -INFINITY;
}

void penalise(const Logits& row, std::span<const i64> history, std::span<const i64> suffix, i64 prompt_length,
              const Factors& factors) {
  static thread_local std::vector<int32_t> marks;  // 0 for an unseen token, and otherwise 1 more than its count.
  static thread_local std::vector<i64> seen;
  marks.resize(std::max<i64>(marks.size(), row.n));
  seen.clear();
  i64 position = 0;
  for (const auto& part : {history, suffix}) {
    for (const i64 token : part) {
      const bool is_generated = position++ >= prompt_length;
      const i64 column = row.column(token);
      if (column < 0) continue;
      if (!marks[column]) seen.push_back(column), marks[column] = 1;
      marks[column] += is_generated;
    }
  }
  for (const i64 column : seen) {
    float& x = row.x[column];
    x = x > 0 ? x / factors.repetition_penalty : x * factors.repetition_penalty;
    if (const int count = std::exchange(marks[column], 0) - 1)
      x -= factors.frequency_penalty * count + factors.presence_penalty;
  }
}

// The least logit of the fewest best tokens that hold `top_p` of the weight.
float nucleus_floor(const Logits& row, float peak, float floor, const Factors& factors) {
  struct Token {
    float logit, weight;
  };
  static thread_local Scratch weight_memory, token_memory;
  float* weights = weight_memory.reserve<float>(row.n);
  const double total = weigh(row.x, row.n, peak, floor, factors.temperature, weights);
  // All the tokens below this weigh less together than what is cut.
  const float negligible = (1 - factors.top_p) * total / (row.n + 1);
  Token* tokens = token_memory.reserve<Token>(row.n);
  i64 low = 0, high = 0;
  for (i64 i = 0; i < row.n; ++i)
    if (weights[i] > negligible || row.x[i] == peak) tokens[high++] = {row.x[i], weights[i]};
  for (double needed = factors.top_p * total; high - low > 1;) {
    const i64 middle = (low + high) / 2;
    std::nth_element(tokens + low, tokens + middle, tokens + high, [](Token a, Token b) { return a.logit > b.logit; });
    double better = 0;
    for (i64 i = low; i < middle; ++i) better += tokens[i].weight;
    if (better >= needed)
      high = middle;
    else
      low = middle, needed -= better;
  }
  return tokens[low].logit;
}

void truncate(const Logits& row, i64 top_k, const Factors& factors) {
  const bool has_top_k = top_k > 0 && top_k < row.n;
  if (!has_top_k && !(factors.min_p > 0) && !(factors.top_p < 1)) return;
  const i64 best = best_index(row.x, row.n);
  if (best < 0) return;
  const float peak = row.x[best];
  float floor = factors.min_p > 0 ? std::min<float>(peak + factors.temperature * std::log(double{factors.min_p}), peak)
                                  : -INFINITY;
  if (has_top_k) {
    std::vector<float> top(top_k);
    std::partial_sort_copy(row.x, row.x + row.n, top.begin(), top.end(), std::greater<>());
    floor = std::max(floor, top.back());
  }
  if (factors.top_p < 1) floor = std::max(floor, nucleus_floor(row, peak, floor, factors));
  for (i64 i = 0; i < row.n; ++i) row.x[i] = row.x[i] < floor ? -INFINITY : row.x[i];
}

bool lies_within(i64 first, std::initializer_list<i64> counts, i64 size) {
  if (first < 0 || first > size) return false;
  for (const i64 count : counts) {
    if (count < 0 || count > size - first) return false;
    first += count;
  }
  return true;
}

}  // namespace

AD_KERNEL(process_logits) {
  const Tensor& logits = args.matrix("logits");
  const Records<Row> rows(args, "rows");
  const Tensor& suffixes = args.table("suffixes");
  const Requests requests(args, rows);
  const Tensor &lists = args.indices("token_lists"), &biases = args.vector("biases"),
               *masks = args.optional("masks", DType::i32, 2);
  const i64 n = logits.cols(), *token_map = optional_ids(args, "token_map", n);
  const Tensor* columns = args.optional("columns", DType::i64, 1);
  require(rows.size() <= logits.rows() && rows.size() == suffixes.rows(),
          "rows needs a row of logits and a suffix for each of its own");
  for (i64 r = 0; r < rows.size(); ++r) {
    const Settings settings = requests.settings[rows[r].request];
    require(lies_within(settings.first_id, {settings.biased, settings.stops, settings.history}, lists.rows()) &&
                lies_within(settings.first_bias, {settings.biased}, biases.rows()),
            "a request's lists lie outside token_lists or biases");
    require(rows[r].mask < 0 || (masks && rows[r].mask < masks->rows() && masks->cols() * 32 >= n),
            "a row's mask is missing or too short");
  }

  const Tensor& out = args.output().resize(DType::f32, rows.size(), n);
  parallel_for(rows.size(), rows.size() * n, [&](i64 r) {
    const Row described = rows[r];
    const Settings settings = requests.settings[described.request];
    const Factors factors = requests.factors[described.request];
    const Logits row{out.floats(r), n, columns};
    const i64 *biased = lists.ints(settings.first_id), *stops = biased + settings.biased,
              *history = stops + settings.stops;
    std::copy_n(logits.floats(r), n, row.x);
    for (i64 i = 0; token_map && i < n; ++i) row.x[i] = token_map[i] < 0 ? -INFINITY : row.x[i];
    if (described.mask >= 0) keep_allowed(row, masks->row<uint32_t>(described.mask));
    for (i64 i = 0; i < settings.biased; ++i)
      if (const i64 column = row.column(biased[i]); column >= 0)
        row.x[column] += *biases.floats(settings.first_bias + i);
    for (i64 i = 0; i < settings.stops && settings.length + described.offset < settings.min_length; ++i)
      if (const i64 column = row.column(stops[i]); column >= 0) row.x[column] = -INFINITY;
    if (settings.history)
      penalise(row, {history, history + settings.history}, {suffixes.ints(r), suffixes.ints(r) + suffixes.cols()},
               settings.prompt_length, factors);
    if (factors.temperature > 0) truncate(row, settings.top_k, factors);
  });
}

AD_KERNEL(keep_processed) {
  const Tensor &logits = args.matrix("logits"), &processed = args.matrix("processed");
  const Records<Row> rows(args, "rows");
  const Requests requests(args, rows);
  const Tensor& counts = args.indices("counts");
  const i64 n = logits.cols(), centred = args.integer();
  require_shape(processed, "processed", {rows.size(), n});
  require(rows.size() <= logits.rows() && counts.rows() == logits.rows(),
          "logits needs a row for each of rows, and counts an entry for each row of logits");
  const i64 kept = std::count_if(counts.ints(), counts.ints(rows.size()), [](i64 count) { return count > 0; });
  parallel_for(rows.size(), kept * n, [&](i64 r) {
    if (*counts.ints(r) <= 0) return;
    const float *x = processed.floats(r), temperature = requests.factors[rows[r].request].temperature;
    const i64 best = temperature > 0 ? best_index(x, n) : -1;
    if (best < 0) return void(std::copy_n(x, n, logits.floats(r)));
    const Vec peak = splat(centred ? x[best] : 0), lowest = splat(-FLT_MAX);
    for (i64 i = 0; i < n; i += kLanes) {
      const Vec values = load(x + i, n - i, -INFINITY);
      const Vec divided = min(max((values - peak) / splat(temperature), lowest), splat(FLT_MAX));
      store(logits.floats(r) + i, where_less(values, lowest, values, divided), n - i);
    }
  });
}

AD_KERNEL(add_noise) {
  const Tensor& logits = args.matrix("logits");
  const Records<Row> rows(args, "rows");
  const Requests requests(args, rows);
  const i64 n = logits.cols(), *token_map = optional_ids(args, "token_map", n), drafting = args.integer();
  require(rows.size() == logits.rows(), "rows needs one entry per row of logits");
  struct Noisy {
    i64 row;
    float peak;
  };
  std::vector<Noisy> noisy;
  for (i64 r = 0; r < rows.size(); ++r) {
    if (requests.factors[rows[r].request].temperature == 0 ||
        !(drafting || requests.settings[rows[r].request].rule == kExact))
      continue;
    if (const i64 best = best_index(logits.floats(r), n); best >= 0) noisy.push_back({r, logits.floats(r)[best]});
  }

  constexpr i64 kChunk = 4096;
  const i64 chunks = ceil_div(n, kChunk);
  parallel_for(noisy.size() * chunks, noisy.size() * n * 16, [&](i64 task) {
    const auto [r, peak] = noisy[task / chunks];
    const Noise noise = requests.noise(rows[r]);
    const Vec temperature = splat(requests.factors[rows[r].request].temperature);
    for (i64 i = task % chunks * kChunk, end = std::min(i + kChunk, n); i < end; i += kLanes) {
      const Vec x = load(logits.floats(r) + i, n - i, -INFINITY);
      if (largest(x) == -INFINITY) continue;
      uint32_t tokens[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) tokens[lane] = i + lane;
      if (token_map) std::copy_n(token_map + i, std::min<i64>(kLanes, n - i), tokens);
      store(logits.floats(r) + i, fma(temperature, noise.gumbel(tokens), x - splat(peak)), n - i);
    }
  });
  for (const auto [r, peak] : noisy) {
    if (requests.settings[rows[r].request].rule != kRatioTest) continue;
    float* x = logits.floats(r);
    for (i64 i = 0, drawn = best_index(x, n); i < n; ++i) x[i] = i == drawn ? x[i] : -INFINITY;
  }
}

AD_KERNEL(describe_drafts) {
  const Spans spans(args.table("spans"));
  const Tensor &new_tokens = args.table("new_tokens"), &tokens = args.table("pool_tokens"),
               &parents = args.table("pool_parents");
  const Tensor& fed_nodes = args.table("fed_nodes");
  const i64 levels = std::max<i64>(args.integer(), 1), batch = spans.size();
  require(new_tokens.rows() == batch && tokens.rows() == batch && fed_nodes.rows() == batch,
          "every table needs one row per span");
  require_shape(parents, "pool_parents", {batch, tokens.cols()});
  std::vector<Row> rows;
  std::vector<std::vector<i64>> suffixes;
  i64 width = 0;
  for (i64 b = 0; b < batch; ++b) {
    const i64 accepted = used_length(new_tokens, b), fed = spans[b].nodes();
    require(fed <= fed_nodes.cols(), "a tree has outgrown its pool");
    for (i64 at = std::max<i64>(fed - spans[b].rows, 0); at < fed; ++at) {
      std::vector<i64> suffix(new_tokens.ints(b), new_tokens.ints(b) + accepted);
      for (i64 node = fed_nodes.ints(b)[at]; node != 0; node = parents.ints(b)[node]) {
        require(node > 0 && node < tokens.cols() && parents.ints(b)[node] < node,
                "a node's parent must be an earlier node");
        suffix.insert(suffix.begin() + accepted, tokens.ints(b)[node]);
      }
      width = std::max<i64>(width, suffix.size());
      for (i64 offset = suffix.size(); offset < std::ssize(suffix) + levels; ++offset) {
        rows.push_back({b, offset, offset - accepted});
        suffixes.push_back(suffix);
      }
    }
  }
  const Tensor& table = args.output().resize(DType::i64, rows.size(), sizeof(Row) / sizeof(i64));
  const Tensor& padded = args.output().resize(DType::i64, rows.size(), width).fill<i64>(-1);
  for (i64 r = 0; r < std::ssize(rows); ++r) {
    std::memcpy(table.ints(r), &rows[r], sizeof(Row));
    std::copy(suffixes[r].begin(), suffixes[r].end(), padded.ints(r));
  }
}

}  // namespace ad
