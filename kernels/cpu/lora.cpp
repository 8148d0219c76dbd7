// Adds each row's LoRA adapter to a product. Rows that share an adapter read it together, and each sum has one order.
// Decoding is bound by memory, and the processor's own prefetching reads these streams at full speed.
#include <numeric>
#include <span>
#include <vector>

#include "activation.h"
#include "pool.h"
#include "spans.h"

namespace ad {
namespace {

// A tile of sums in registers has up to kSide rows, and kSide ranks or vectors of outputs.
constexpr int kSide = kVectorRegisters / kParts >= 32 ? 4 : 2;
constexpr i64 kGroupRows = 16;  // Their inputs stay in the second-level cache.
constexpr i64 kRun = 512;       // The outputs that a task finishes for a group.

// Rows that have one slot, which is -1 for the base.
struct Group {
  i64 slot;
  std::span<const i64> rows;
};

struct Tables {
  const Tensor &starts, &ranks, &down, &up, &has_gains, &gains;

  i64 num_slots() const { return ranks.rows(); }
  i64 segments() const { return ranks.cols(); }
  i64 max_rank() const { return down.shape[2]; }
  i64 inputs() const { return down.shape[3]; }
  i64 outputs() const { return up.shape[2]; }
  i64 start(i64 segment) const { return *starts.ints(segment); }
  i64 rank(i64 slot, i64 segment) const { return slot < 0 ? 0 : ranks.ints(slot)[segment]; }
  template <class Factor>
  const Factor* down_of(i64 slot, i64 segment) const {
    return down.row<Factor>(slot) + segment * max_rank() * inputs();
  }

  void check(i64 width) const {
    require(down.dtype == up.dtype && (up.dtype == DType::f32 || up.dtype == DType::f16),
            "down and up must both be float32 or float16 tensors");
    require_shape(starts, "starts", {segments() + 1});
    require_shape(down, "down", {num_slots(), segments(), -1, -1});
    require_shape(up, "up", {num_slots(), max_rank(), width});
    require_shape(has_gains, "has_gains", {num_slots()});
    require_shape(gains, "gains", {num_slots(), width});
    require(start(0) == 0 && start(segments()) == width, "starts must go from 0 to the width of y");
    for (i64 segment = 0; segment < segments(); ++segment)
      require(start(segment) <= start(segment + 1), "starts must not fall");
  }
};

// As `load` with a count, for factors of either type.
template <class Factor>
AD_INLINE Vec load_factors(const Factor* p, i64 remaining) {
  if (remaining >= kLanes) return load(p);
  Factor lanes[kLanes] = {};
  std::copy_n(p, remaining, lanes);
  return load(lanes);
}

// low[r][j] = x[r] . down[j], for `count` ranks of at most kSide.
template <int R, class Factor>
void shrink_tile(const float* const* x, const Factor* down, i64 inputs, i64 count, float* const* low) {
  const Factor* factors[kSide];
  for (int j = 0; j < kSide; ++j) factors[j] = down + std::min<i64>(j, count - 1) * inputs;
  Vec sums[R][kSide] = {};
  const auto add = [&](i64 k, i64 remaining) __attribute__((always_inline)) {
    Vec weights[kSide];
    AD_UNROLL
    for (int j = 0; j < kSide; ++j) weights[j] = load_factors(factors[j] + k, remaining);
    AD_UNROLL
    for (int r = 0; r < R; ++r) {
      const Vec values = load(x[r] + k, remaining);
      AD_UNROLL
      for (int j = 0; j < kSide; ++j) sums[r][j] = fma(values, weights[j], sums[r][j]);
    }
  };
  i64 k = 0;
  for (; k + kLanes <= inputs; k += kLanes) add(k, kLanes);
  if (k < inputs) add(k, inputs - k);
  AD_UNROLL
  for (int r = 0; r < R; ++r) {
    AD_UNROLL
    for (int j = 0; j < kSide; ++j)
      if (j < count) low[r][j] = sum(sums[r][j]);
  }
}

// out[r] = y[r] + low[r] @ up, for V vectors of outputs from `at` on. Only the last may be partial.
template <int R, int V, class Factor>
AD_INLINE void expand_tile(const float* const* low, i64 rank, const Factor* up, i64 stride, const float* const* y,
                           float* const* out, i64 at, i64 remaining) {
  Vec sums[R][V] = {};
  for (i64 j = 0; j < rank; ++j) {
    Vec weights[V];
    AD_UNROLL
    for (int v = 0; v < V; ++v) weights[v] = load_factors(up + j * stride + at + v * kLanes, remaining);
    AD_UNROLL
    for (int r = 0; r < R; ++r) {
      const Vec value = splat(low[r][j]);
      AD_UNROLL
      for (int v = 0; v < V; ++v) sums[r][v] = fma(value, weights[v], sums[r][v]);
    }
  }
  AD_UNROLL
  for (int r = 0; r < R; ++r) {
    AD_UNROLL
    for (int v = 0; v < V; ++v) {
      const i64 column = at + v * kLanes;
      store(out[r] + column, load(y[r] + column, remaining) + sums[r][v], remaining);
    }
  }
}

template <int R, class Factor>
void expand_rows(const float* const* low, i64 rank, const Factor* up, i64 stride, const float* const* y,
                 float* const* out, i64 count) {
  i64 at = 0;
  for (; at + kSide * kLanes <= count; at += kSide * kLanes)
    expand_tile<R, kSide>(low, rank, up, stride, y, out, at, kLanes);
  for (; at < count; at += kLanes) expand_tile<R, 1>(low, rank, up, stride, y, out, at, count - at);
}

// Calls body with the first of each tile of a group's rows, and their number as a constant.
template <class Body>
void for_each_tile(const Group& group, Body body) {
  const i64 count = group.rows.size();
  for (i64 first = 0; first < count; first += kSide)
    with_constant<kSide>(std::min<i64>(count - first, kSide), [&](auto height) { body(first, height); });
}

template <class Factor>
class Adapting {
 public:
  Adapting(const Tables& tables, const Tensor& y, const Tensor& x, const float* bias, i64 widest_rank)
      : tables_(tables), y_(y), x_(x), bias_(bias), widest_rank_(widest_rank) {
    static thread_local Scratch scratch;
    low_ = scratch.reserve<float>(y.rows() * tables.segments() * widest_rank);
  }

  // For kSide ranks from `first_rank` on.
  void shrink(const Group& group, i64 segment, i64 first_rank) const {
    const i64 inputs = tables_.inputs(), count = std::min<i64>(tables_.rank(group.slot, segment) - first_rank, kSide);
    if (count <= 0) return;
    const Factor* down = tables_.down_of<Factor>(group.slot, segment) + first_rank * inputs;
    if (x_.dtype == DType::i64) {
      for (i64 row : group.rows)
        for (i64 j = 0; j < count; ++j)
          store(low(row, segment) + first_rank + j, load_factors(down + j * inputs + *x_.ints(row), 1), 1);
      return;
    }
    const i64 first_input = x_.cols() == inputs ? 0 : segment * inputs;
    for_each_tile(group, [&](i64 first, auto height) {
      const float* x[height];
      float* to[height];
      for (int r = 0; r < height; ++r) {
        x[r] = x_.floats(group.rows[first + r]) + first_input;
        to[r] = low(group.rows[first + r], segment) + first_rank;
      }
      shrink_tile<height>(x, down, inputs, count, to);
    });
  }

  // Points `results` at each row's adapted outputs from `begin` to `end`. Those that differ from y's go into `room`.
  void expand(const Group& group, i64 begin, i64 end, float* const* room, const float** results) const {
    const i64 height = group.rows.size();
    for (i64 r = 0; r < height; ++r) results[r] = y_.floats(group.rows[r]) + begin;
    if (group.slot < 0) return;
    for (i64 segment = 0; segment < tables_.segments(); ++segment) {
      const i64 from = std::max(begin, tables_.start(segment)), to = std::min(end, tables_.start(segment + 1));
      if (from < to) expand_segment(group, segment, from, to - from, room, from - begin);
    }
    for (i64 r = 0; r < height; ++r) {
      if (*tables_.has_gains.ints(group.slot)) scale(room[r], tables_.gains.floats(group.slot), begin, end);
      results[r] = room[r];
    }
  }

 private:
  float* low(i64 row, i64 segment) const { return low_ + (row * tables_.segments() + segment) * widest_rank_; }

  void expand_segment(const Group& group, i64 segment, i64 column, i64 count, float* const* room, i64 at) const {
    const i64 rank = tables_.rank(group.slot, segment);
    for_each_tile(group, [&](i64 first, auto height) {
      const float *lows[height], *y[height];
      float* out[height];
      for (int r = 0; r < height; ++r) {
        const i64 row = group.rows[first + r];
        lows[r] = low(row, segment), y[r] = y_.floats(row) + column, out[r] = room[first + r] + at;
        if (!rank) std::copy_n(y[r], count, out[r]);
      }
      if (rank)
        expand_rows<height>(lows, rank, tables_.up.row<Factor>(group.slot) + column, tables_.outputs(), y, out, count);
    });
  }

  void scale(float* values, const float* gains, i64 begin, i64 end) const {
    for (i64 column = begin; column < end; column += kLanes, values += kLanes) {
      const i64 remaining = end - column;
      const Vec gain = load(gains + column, remaining), scaled = load(values, remaining) * gain;
      store(values, bias_ ? scaled + load(bias_ + column, remaining) * (splat(1) - gain) : scaled, remaining);
    }
  }

  const Tables& tables_;
  const Tensor &y_, &x_;
  const float* bias_;
  i64 widest_rank_;
  float* low_;
};

// `order` is left holding the rows that the groups point to.
std::vector<Group> group_rows(const Tensor* slots, i64 rows, i64 num_slots, std::vector<i64>& order) {
  const auto slot_of = [&](i64 row) { return slots ? *slots->ints(row) : 0; };
  order.resize(rows);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](i64 a, i64 b) { return slot_of(a) < slot_of(b); });
  std::vector<Group> groups;
  for (i64 first = 0, end = 0; first < rows; first = end) {
    const i64 slot = slot_of(order[first]);
    require(slot >= -1 && slot < num_slots, "a slot is out of range");
    while (end < std::min(rows, first + kGroupRows) && slot_of(order[end]) == slot) ++end;
    groups.push_back({slot, std::span(order).subspan(first, end - first)});
  }
  return groups;
}

i64 widest_rank(const Tables& tables, const std::vector<Group>& groups) {
  i64 widest = 0;
  for (const Group& group : groups) {
    for (i64 segment = 0; segment < tables.segments(); ++segment) {
      const i64 rank = tables.rank(group.slot, segment);
      require(rank >= 0 && rank <= tables.max_rank(), "a rank is out of range");
      widest = std::max(widest, rank);
    }
  }
  return widest;
}

void check_inputs(const Tensor& x, i64 rows, const Tables& tables) {
  if (x.dtype == DType::i64) {
    require_shape(x, "x", {rows});
    for (i64 r = 0; r < rows; ++r) require(*x.ints(r) >= 0 && *x.ints(r) < tables.inputs(), "an id is out of range");
    return;
  }
  require(x.dtype == DType::f32, "x must be a float32 matrix, or int64 ids");
  require_shape(x, "x", {rows, -1});
  require(x.cols() == tables.inputs() || x.cols() == tables.segments() * tables.inputs(),
          "x must hold one input, or one for each segment");
}

template <class Factor>
void add_adapters(const Tables& tables, const std::vector<Group>& groups, const Tensor& y, const Tensor& x,
                  const float* bias, bool gated, Activation activation, const Tensor& out) {
  const i64 rows = out.rows(), width = out.cols(), num_groups = groups.size(), rank = widest_rank(tables, groups);
  const Adapting<Factor> adapting(tables, y, x, bias, rank);

  const i64 blocks = ceil_div(rank, kSide), per_group = tables.segments() * blocks;
  parallel_for(num_groups * per_group, rows * tables.segments() * rank * tables.inputs(), [&](i64 task) {
    adapting.shrink(groups[task / per_group], task % per_group / blocks, task % blocks * kSide);
  });

  const i64 runs = ceil_div(width, kRun);
  parallel_for(num_groups * runs, rows * y.cols() * (rank + 4), [&](i64 task) {
    const Group& group = groups[task / runs];
    const i64 begin = task % runs * kRun, end = std::min(begin + kRun, width), height = group.rows.size();
    alignas(64) float up_room[kGroupRows][kRun];
    float *outs[kGroupRows] = {}, *up_rooms[kGroupRows] = {};
    const float *sums[kGroupRows], *ups[kGroupRows];
    for (i64 r = 0; r < height; ++r) outs[r] = out.floats(group.rows[r]) + begin, up_rooms[r] = up_room[r];
    adapting.expand(group, begin, end, outs, sums);
    if (gated) adapting.expand(group, width + begin, width + end, up_rooms, ups);
    for (i64 r = 0; r < height; ++r) {
      if (sums[r] == outs[r] && !gated && activation == Activation::none) continue;
      for (i64 at = 0, remaining = end - begin; remaining > 0; at += kLanes, remaining -= kLanes) {
        const Vec result = activate(load(sums[r] + at, remaining), activation);
        store(outs[r] + at, gated ? result * load(ups[r] + at, remaining) : result, remaining);
      }
    }
  });
}

}  // namespace

AD_KERNEL(row_slots) {
  const Tensor& tokens = args.indices("tokens");
  const Spans spans(args.table("spans"));
  const Tensor& slots = args.indices("adapter_slots");
  require_shape(slots, "adapter_slots", {spans.size()});
  require(spans.rows() <= tokens.rows(), "the spans have more rows than there are tokens");
  const Tensor& out = args.output().resize(DType::i64, tokens.rows()).fill<i64>(-1);
  for (i64 b = 0; b < spans.size(); ++b) std::fill_n(out.ints(spans[b].first_row), spans[b].rows, *slots.ints(b));
}

AD_KERNEL(add_lora) {
  const Tensor &y = args.matrix("y"), &x = args.tensor();
  const Tensor* slots = args.optional("slots", DType::i64, 1);
  const float* bias = args.optional_vector("bias", y.cols());
  const bool gated = args.integer();
  const Activation activation = activation_named(args.text());
  const Tables tables{args.indices("starts"), args.table("ranks"),       args.tensor(),
                      args.tensor(),          args.indices("has_gains"), args.matrix("gains")};
  const i64 rows = y.rows(), width = gated ? y.cols() / 2 : y.cols();
  require(!gated || y.cols() % 2 == 0, "a gated y must have an even width");
  tables.check(y.cols());
  check_inputs(x, rows, tables);
  if (slots) require_shape(*slots, "slots", {rows});
  std::vector<i64> order;
  const std::vector<Group> groups = group_rows(slots, rows, tables.num_slots(), order);
  const Tensor& out = args.output().resize(DType::f32, rows, width);
  const auto add = tables.up.dtype == DType::f16 ? add_adapters<Half> : add_adapters<float>;
  add(tables, groups, y, x, bias, gated, activation, out);
}

}  // namespace ad
