// Paged attention over a prefix and a tree. A score is one chain along the head's dimensions; the
// softmax and the sum of values go in order of logical position, wherever the entries lie.
#include <vector>

#include "kv_cache.h"
#include "pool.h"

namespace ad {
namespace {

constexpr int kQueries = std::min(kTileRows, 6);  // Queries that share each load of a key or value.
// Vectors of sums per query that fit in registers beside Q queries.
constexpr int widest(int queries) { return std::max(1, std::min(4, kTileRows * 2 / 3 / queries)); }

// Cache indices that lie side by side in one block.
struct Run {
  i64 index, slot, count;
};

// One head of one row. It sees positions [first, last); from `direct` on they are tree nodes off the straight line.
struct Query {
  const float* vector;
  float* out;
  i64 index, first, direct, last;
  float* weights;  // By cache index while scoring, then by position.
  i64* nodes;      // The tree node at each depth of its path.
  float* sums;
};

struct Problem {
  const Tensor &q, &out, *parents;
  const KvCache& cache;
  const Spans& spans;
  i64 group, value_dim, window;
  float scale;
  bool causal;
};

template <class T>
void append(const Tensor& k, const Tensor& v, const KvCache& cache, i64 request, const Span& span, i64 head) {
  const i64 key_dim = cache.key_dim(), value_dim = v.cols() / cache.heads();
  for (i64 index = span.first_index; index < span.end(); ++index) {
    const i64 slot = cache.slot(request, index), row = span.row_of(index);
    T* key = cache.key<T>(head, slot);
    for (i64 d = 0; d < key_dim; d += kLanes) {
      T rounded[kLanes];
      store(rounded, load(k.floats(row) + head * key_dim + d, key_dim - d));
      for (i64 i = 0; i < std::min<i64>(kLanes, key_dim - d); ++i) key[(d + i) * kLanes] = rounded[i];
    }
    for (i64 d = 0; d < value_dim; d += kLanes)
      store(cache.value<T>(head, slot) + d, load(v.floats(row) + head * value_dim + d, value_dim - d));
  }
}

void append_all(const Tensor& k, const Tensor& v, const KvCache& cache, DType dtype, const Spans& spans) {
  require(k.rows() == spans.rows() && v.rows() == spans.rows(), "k and v need the rows that spans describes");
  require(k.cols() == cache.heads() * cache.key_dim() && v.cols() % cache.heads() == 0 &&
              round_up(v.cols() / cache.heads(), kLanes) == cache.value_stride(),
          "the widths of k and v do not fit the cache");
  with_float_type(dtype, [&]<class T>(T*) {
    parallel_for(cache.heads(), k.rows() * k.cols() * 32, [&](i64 head) {
      for (i64 b = 0; b < spans.size(); ++b) append<T>(k, v, cache, b, spans[b], head);
    });
  });
}

// The queries of one request that share a key head and are computed together.
template <class T>
class Tile {
 public:
  Tile(const Problem& problem, i64 request, i64 head) : problem_(problem), cache_(problem.cache), request_(request), head_(head) {}

  void attend(i64 first_query, i64 count) {
    const Span span = problem_.spans[request_];
    const i64 stride = round_up(span.end(), kLanes) + kLanes, value_stride = cache_.value_stride();
    static thread_local Scratch floats, ints, run_memory;
    float* memory = floats.reserve<float>(count * (stride + value_stride));
    i64* nodes = ints.reserve<i64>(count * span.nodes());
    runs_ = run_memory.reserve<Run>(span.end());

    Query queries[kQueries];
    i64 lowest = span.end(), shared_first = 0, shared_last = span.end();
    for (i64 i = 0; i < count; ++i, memory += stride + value_stride) {
      Query& query = queries[i] = describe(span, first_query + i, memory, memory + stride, nodes + i * span.nodes());
      lowest = std::min(lowest, query.first);
      shared_first = std::max(shared_first, query.first);
      shared_last = std::min(shared_last, query.direct);
    }

    const i64 end = std::max(queries[count - 1].index + 1, queries[count - 1].last);
    with_constant<kQueries>(count, [&](auto constant) { score<constant>(queries, lowest, end); });
    float totals[kQueries];
    for (i64 i = 0; i < count; ++i) totals[i] = soften(queries[i], span.tree_start);

    const bool shared = shared_first < shared_last;
    if (shared) {
      for (i64 i = 0; i < count; ++i) mix<1>(queries + i, find_runs(queries[i].first, shared_first));
      with_constant<kQueries>(count, [&](auto constant) { mix<constant>(queries, find_runs(shared_first, shared_last)); });
    }
    for (i64 i = 0; i < count; ++i) {
      const Query& query = queries[i];
      i64 runs = find_runs(shared ? shared_last : query.first, query.direct);
      for (i64 position = std::max(query.first, query.direct); position < query.last; ++position)
        runs_[runs++] = {position, cache_.slot(request_, span.tree_start + query.nodes[position - span.tree_start]), 1};
      mix<1>(&query, runs);
      for (i64 d = 0; d < problem_.value_dim; d += kLanes)
        store(query.out + d, load(query.sums + d) / splat(totals[i]), problem_.value_dim - d);
    }
  }

 private:
  Query describe(const Span& span, i64 number, float* weights, float* sums, i64* nodes) const {
    const i64 index = span.first_index + number / problem_.group, row = span.row_of(index);
    const i64 head = head_ * problem_.group + number % problem_.group;
    i64 direct = index + 1, last = index + 1;
    if (problem_.parents && index >= span.tree_start) {
      i64 length = 0, straight = 0;
      for (i64 node = index - span.tree_start; node >= 0; node = problem_.parents->ints(request_)[node]) nodes[length++] = node;
      std::reverse(nodes, nodes + length);
      while (straight < length && nodes[straight] == straight) ++straight;
      direct = span.tree_start + straight;
      last = span.tree_start + length;
    }
    std::fill_n(sums, cache_.value_stride(), 0.f);
    const i64 first = problem_.window ? std::max<i64>(last - problem_.window, 0) : 0;
    if (!problem_.causal) direct = last = span.end();
    return {problem_.q.floats(row) + head * cache_.key_dim(), problem_.out.floats(row) + head * problem_.value_dim,
            index, first, direct, last, weights, nodes, sums};
  }

  i64 find_runs(i64 index, i64 end) {
    i64 count = 0;
    while (index < end) {
      const i64 page_end = std::min(end, (index / cache_.page_size + 1) * cache_.page_size);
      for (i64 slot = cache_.slot(request_, index); index < page_end;) {
        const i64 length = std::min(page_end - index, kLanes - slot % kLanes);
        runs_[count++] = {index, slot, length};
        index += length;
        slot += length;
      }
    }
    return count;
  }

  template <int Q>
  void score(const Query* queries, i64 first, i64 end) {
    constexpr int P = widest(Q);
    const i64 count = find_runs(first, end), dim = cache_.key_dim();
    const auto block_of = [&](i64 run) { return cache_.key<T>(head_, runs_[std::min(run, count - 1)].slot / kLanes * kLanes); };
    for (i64 run = 0; run < count; run += P) {
      const T *blocks[P], *upcoming[P];
      AD_UNROLL for (int p = 0; p < P; ++p) {
        blocks[p] = block_of(run + p);
        upcoming[p] = block_of(run + P + p);
      }
      Vec sums[Q][P] = {};
      for (i64 d = 0; d < dim; ++d) {
        AD_UNROLL for (int p = 0; p < P; ++p) {
          __builtin_prefetch(upcoming[p] + d * kLanes);
          const Vec keys = load(blocks[p] + d * kLanes);
          AD_UNROLL for (int i = 0; i < Q; ++i) sums[i][p] = fma(splat(queries[i].vector[d]), keys, sums[i][p]);
        }
      }
      // Lanes past a run's end land where the next run, or nobody, will look.
      AD_UNROLL for (int p = 0; p < P; ++p) {
        if (run + p >= count) break;
        const Run& at = runs_[run + p];
        AD_UNROLL for (int i = 0; i < Q; ++i) {
          float* to = queries[i].weights + at.index;
          store(to, sums[i][p] * splat(problem_.scale));
          if (at.slot % kLanes) std::copy_n(to + at.slot % kLanes, at.count, to);
        }
      }
    }
  }

  // Moves the scores of a query's ancestors to their positions, exponentiates, and returns the total.
  static float soften(const Query& query, i64 tree_start) {
    for (i64 position = std::max(query.first, query.direct); position < query.last; ++position)
      query.weights[position] = query.weights[tree_start + query.nodes[position - tree_start]];
    float* weights = query.weights + query.first;
    const i64 n = query.last - query.first;
    store(weights + n, splat(-INFINITY));
    const Vec peak = splat(largest(weights, round_up(n, kLanes)));
    Vec total{};
    for (i64 i = 0; i < n; i += kLanes) {
      const Vec weight = exp(load(weights + i) - peak);
      store(weights + i, weight);
      total = total + weight;
    }
    return sum(total);
  }

  // Adds the weighted values of the first `count` runs to each query's sums.
  template <int Q>
  void mix(const Query* queries, i64 count) const {
    constexpr i64 kRunsInCache = 8;  // Their values stay in the first-level cache from one slice of dimensions to the next.
    const i64 stride = cache_.value_stride();
    for (i64 run = 0; run < count; run += kRunsInCache) {
      for (i64 d = 0; d < stride; d += widest(Q) * kLanes) {
        with_constant<widest(Q)>((stride - d) / kLanes, [&](auto width) {
          mix_slice<Q, width>(queries, run, std::min(run + kRunsInCache, count), count, d);
        });
      }
    }
  }

  template <int Q, int P>
  void mix_slice(const Query* queries, i64 run, i64 end, i64 count, i64 d) const {
    const i64 stride = cache_.value_stride();
    Vec sums[Q][P];
    AD_UNROLL for (int i = 0; i < Q; ++i)
      AD_UNROLL for (int p = 0; p < P; ++p) sums[i][p] = load(queries[i].sums + d + p * kLanes);
    for (; run < end; ++run) {
      const T* values = cache_.value<T>(head_, runs_[run].slot) + d;
      const T* upcoming = cache_.value<T>(head_, runs_[std::min(run + (Q == 1 ? 2 : 8), count - 1)].slot) + d;
      for (i64 at = runs_[run].index, stop = at + runs_[run].count; at < stop; ++at, values += stride, upcoming += stride) {
        AD_UNROLL for (int p = 0; p < P; ++p) {
          if (p * kLanes * sizeof(T) % 64 == 0) __builtin_prefetch(upcoming + p * kLanes);
          const Vec value = load(values + p * kLanes);
          AD_UNROLL for (int i = 0; i < Q; ++i) sums[i][p] = fma(splat(queries[i].weights[at]), value, sums[i][p]);
        }
      }
    }
    AD_UNROLL for (int i = 0; i < Q; ++i)
      AD_UNROLL for (int p = 0; p < P; ++p) store(queries[i].sums + d + p * kLanes, sums[i][p]);
  }

  const Problem& problem_;
  const KvCache& cache_;
  const i64 request_, head_;
  Run* runs_ = nullptr;
};

template <class T>
void attend_all(const Problem& problem) {
  struct Task { i64 request, first_query, count; };
  std::vector<Task> tasks;
  const i64 heads = problem.cache.heads();
  i64 work = 0;
  for (i64 b = 0; b < problem.spans.size(); ++b) {
    const i64 queries = problem.spans[b].rows * problem.group, tiles = ceil_div(queries, kQueries);
    for (i64 t = 0; t < tiles; ++t) tasks.push_back({b, queries * t / tiles, queries * (t + 1) / tiles - queries * t / tiles});
    work += problem.spans[b].rows * problem.spans[b].end() * problem.q.cols() * 2;
  }
  const i64 per_head = tasks.size();
  parallel_for(heads * per_head, work, [&](i64 i) {
    const Task& task = tasks[i % per_head];
    Tile<T>(problem, task.request, i / per_head).attend(task.first_query, task.count);
  });
}

}  // namespace

AD_KERNEL(write_cache) {
  const Tensor &k = args.matrix("k"), &v = args.matrix("v"), &keys = args.tensor(), &values = args.tensor();
  const Spans spans(args.table("spans"));
  const Tensor& pages = args.table("pages");
  append_all(k, v, KvCache(keys, values, pages, args.integer(), spans), keys.dtype, spans);
}

AD_KERNEL(paged_attention) {
  const Tensor &q = args.matrix("q"), &k = args.matrix("k"), &v = args.matrix("v");
  const Tensor &keys = args.tensor(), &values = args.tensor();
  const Spans spans(args.table("spans"));
  const Tensor *parents = args.optional("parents", DType::i64, 2), &pages = args.table("pages");
  const KvCache cache(keys, values, pages, args.integer(), spans);
  const float scale = args.real();
  const i64 window = args.integer(), value_dim = v.cols() / cache.heads();
  const bool causal = args.integer();
  if (parents) spans.check_trees(*parents);
  require(causal || !parents, "attention over a tree must be causal");
  require(q.rows() == spans.rows(), "q needs the rows that spans describes");
  require(q.cols() % (cache.heads() * cache.key_dim()) == 0, "the heads of q do not fit the cache");
  require(window >= 0, "window cannot be negative");
  append_all(k, v, cache, keys.dtype, spans);
  const i64 group = q.cols() / k.cols();
  Tensor& out = args.output();
  out.resize(DType::f32, q.rows(), group * v.cols());
  const Problem problem{q, out, parents, cache, spans, group, value_dim, window, scale, causal};
  with_float_type(keys.dtype, [&]<class T>(T*) { attend_all<T>(problem); });
}

}  // namespace ad
