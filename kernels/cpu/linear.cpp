// x @ weight.T. Each output is one chain of multiply-adds in one fixed order, whatever tile or thread holds it.
#include <span>
#include <vector>

#include "activation.h"
#include "operand.h"
#include "panels.h"

namespace ad {
namespace {

constexpr i64 kRowsPerPass = 256;  // Bounds the staged activations, so that they stay in cache.
constexpr i64 kAheadAlone = 3584;  // Bytes to fetch ahead in all the streams of a panel that is read alone.

// Fetches weights ahead of their use, `step` bytes further for every cache line that a stream consumes.
struct Prefetcher {
  const char* next;
  i64 step;

  // With `Lag`, what went to the second level that many bytes ago moves on to the first.
  template <int Streams, i64 Lag = 0>
  AD_INLINE void advance(i64 stream_bytes) {
    AD_UNROLL
    for (int s = 0; s < Streams; ++s) __builtin_prefetch(next + s * stream_bytes, 0, kFetchesFar ? 2 : 3);
    AD_UNROLL
    for (int s = 0; s < Streams && kFetchesFar && Lag; ++s) __builtin_prefetch(next - Lag + s * stream_bytes);
    next += step;
  }

  // Where the first stream ends, the others begin, so it goes on after the last.
  template <int Streams>
  AD_INLINE void wrap(const char* end, i64 stream_bytes, i64 bytes_per_check) {
    if (next >= end && next < end + bytes_per_check) next += (Streams - 1) * stream_bytes;
  }
};

// Float weights are widened in registers, which is exact. The chain takes two values of k from each half of a panel in
// turn, since memory gives a core more from several streams than from one.
template <class W>
struct FloatFormat {
  static constexpr int kRows = kTileRows, kBlock = kFloatBlock, kStreams = 2, kRun = kBlock / kStreams;
  static constexpr i64 kAheadInPair = kFetchesFar ? 1536 : 576;  // Bytes, in each stream of two panels side by side.
  struct Staged {
    float x[kStreams][kRun];
  };

  static void stage(const float* x, i64 width, i64 block, i64 blocks, Staged& to) {
    for (i64 half = 0, k = block * kRun; half < kStreams; ++half, k += blocks * kRun) {
      if (k + kRun <= width)
        std::memcpy(to.x[half], x + k, sizeof to.x[half]);
      else
        for (i64 i = 0; i < kRun; ++i) to.x[half][i] = k + i < width ? x[k + i] : 0;
    }
  }

  template <int R, int P>
  static void tile(const Staged* x, const char* panel, const Panels& weight, Prefetcher ahead, Vec (*out)[2], int at) {
    constexpr i64 kRunBytes = kRun * kLanes * sizeof(W);
    const i64 half_bytes = weight.panel_bytes() / kStreams;
    Vec sums[R][P] = {};
    for (const char* end = panel + half_bytes; panel < end; panel += kRunBytes, x += R) {
      ahead.wrap<P * kStreams>(end, half_bytes, kRunBytes);
      AD_UNROLL
      for (int turn = 0; turn < kBlock; ++turn) {
        const int half = turn / 2 % 2, k = turn / 4 * 2 + turn % 2;
        if (!half && k * kLanes * sizeof(W) % 64 == 0) ahead.advance<P * kStreams>(half_bytes);
        Vec w[P];
        AD_UNROLL
        for (int p = 0; p < P; ++p)
          w[p] = weights_at(reinterpret_cast<const W*>(panel + (p * kStreams + half) * half_bytes), k);
        AD_UNROLL
        for (int r = 0; r < R; ++r) {
          const Vec value = splat(x[r].x[half][k]);
          AD_UNROLL
          for (int p = 0; p < P; ++p) sums[r][p] = fma(value, w[p], sums[r][p]);
        }
        asm volatile("" ::: "memory");  // Stops the compiler from hoisting later loads and spilling the sums.
      }
    }
    AD_UNROLL
    for (int r = 0; r < R; ++r) {
      AD_UNROLL
      for (int p = 0; p < P; ++p) out[r][at + p] = sums[r][p];
    }
  }
};

// Int8 weights meet activations rounded to 16 bits, a block at a time. A block's integer sum is exact.
struct Int8Format {
  static constexpr int kRows = kIntTileRows, kBlock = kInt8Block, kStreams = 1;
  static constexpr i64 kAheadInPair = (kFetchesFar ? 2 : 1) * kInt8BlockBytes;
  struct Staged {
    int16_t x[kBlock];
    float scale;
  };

  static void stage(const float* x, i64 width, i64 block, i64, Staged& to) {
    Vec values[kBlock / kLanes], peak{}, poison{};
    for (int v = 0; v < kBlock / kLanes; ++v) {
      const i64 k = block * kBlock + v * kLanes;
      values[v] = load(x + k, width - k);
      peak = max(peak, abs(values[v]));
      poison = fma(values[v], Vec{}, poison);  // Zero unless a value is not finite.
    }
    const float scale = std::max(largest(peak), 1e-30f) / 32767;
    to.scale = scale + sum(poison);
    for (int v = 0; v < kBlock / kLanes; ++v) {
      const Vec shifted = values[v] * splat(1 / scale) + splat(kRoundingShift);
      for (int i = 0; i < kParts; ++i)
        write(to.x + v * kLanes + i * kRegLanes, __builtin_convertvector((BitReg)shifted.part[i], NarrowReg));
    }
  }

  template <int R, int P>
  static void tile(const Staged* x, const char* panel, const Panels& weight, Prefetcher ahead, Vec (*out)[2], int at) {
    const i64 panel_bytes = weight.panel_bytes();
    for (int r = 0; r < R; ++r)
      for (int p = 0; p < P; ++p) out[r][at + p] = Vec{};
    for (const char* end = panel + panel_bytes; panel < end; panel += kInt8BlockBytes, x += R) {
      const int8_t* block = reinterpret_cast<const int8_t*>(panel);
      IntReg sums[R][P * kParts] = {};
      ahead.wrap<P>(end, panel_bytes, kInt8BlockBytes);
      _Pragma("GCC unroll 1") for (int line = 0; line < kBlock; line += 4) {
        ahead.advance<P, kInt8BlockBytes>(panel_bytes);
        AD_UNROLL
        for (int k = line; k < line + 4; k += 2) {
          ShortReg w[P * kParts];
          AD_UNROLL
          for (int j = 0; j < P * kParts; ++j)
            w[j] = load_bytes(block + j / kParts * panel_bytes + k * kLanes + j % kParts * 2 * kRegLanes);
          AD_UNROLL
          for (int r = 0; r < R; ++r) {
            const ShortReg pair = (ShortReg)(IntReg{} + read<int32_t>(x[r].x + k));
            AD_UNROLL
            for (int j = 0; j < P * kParts; ++j) sums[r][j] += dot_pairs(pair, w[j]);
          }
        }
      }
      ahead.next += ahead.step / 2;  // The scales take half a line.
      AD_UNROLL
      for (int p = 0; p < P; ++p) {
        const Vec scales = scales_of(block + p * panel_bytes);
        AD_UNROLL
        for (int r = 0; r < R; ++r) {
          Vec total;
          AD_UNROLL
          for (int i = 0; i < kParts; ++i) total.part[i] = __builtin_convertvector(sums[r][p * kParts + i], Reg);
          out[r][at + p] = fma(total, scales * splat(x[r].scale), out[r][at + p]);
        }
      }
    }
  }
};

struct Row {
  const float* x;
  float* out;
};

// Turns the sums of a pair of panels into outputs. A gated pair is a gate panel and its up panel.
struct Epilogue {
  i64 width;
  const float* bias;
  Activation activation;
  bool gated;

  void finish(const Vec* sums, float* out, i64 pair) const {
    if (gated) {
      const i64 col = pair * kLanes;
      const Vec gate = biased(sums[0], col, width - col), up = biased(sums[1], width + col, width - col);
      return store(out + col, activate(gate, activation) * up, width - col);
    }
    for (i64 p = 0, col = 2 * pair * kLanes; p < 2 && col < width; ++p, col += kLanes)
      store(out + col, activate(biased(sums[p], col, width - col), activation), width - col);
  }

  AD_INLINE Vec biased(Vec sums, i64 at, i64 remaining) const {
    return bias ? sums + load(bias + at, remaining) : sums;
  }
};

template <class Format>
void multiply(const Row* row, i64 rows, i64 inputs, const Panels& weight, const Epilogue& epilogue) {
  using Staged = typename Format::Staged;
  const i64 tiles = ceil_div(rows, Format::kRows), blocks = weight.blocks, panel_bytes = weight.panel_bytes();
  // Short tiles of one panel wait on their few sums, so rows just past the full tiles go in a tile of two panels.
  const bool has_tail = tiles > 1 && kPairRows < Format::kRows && (rows - 1) % Format::kRows < kPairRows;
  const auto tile_start = [&](i64 tile) {
    return has_tail && tile < tiles ? (rows - kPairRows) * tile / (tiles - 1) : rows * tile / tiles;
  };

  // Interleave each tile's rows, so that it reads one stream.
  static thread_local Scratch scratch;
  Staged* staged = scratch.reserve<Staged>(rows * blocks);
  parallel_for(tiles, rows * inputs, [&](i64 tile) {
    const i64 start = tile_start(tile), height = tile_start(tile + 1) - start;
    for (i64 r = 0; r < height; ++r)
      for (i64 b = 0; b < blocks; ++b)
        Format::stage(row[start + r].x, inputs, b, blocks, staged[start * blocks + b * height + r]);
  });

  parallel_for(weight.count / 2, rows * weight.count * kLanes * inputs, [&](i64 pair) {
    const char* panel = weight.panel(2 * pair);
    for (i64 tile = 0; tile < tiles; ++tile) {
      const i64 start = tile_start(tile), height = tile_start(tile + 1) - start;
      const Staged* from = staged + start * blocks;
      // A lone tile fetches just ahead of itself. Several share the fetching of the next pair.
      Prefetcher ahead{panel + (height <= kPairRows ? Format::kAheadInPair : kAheadAlone / Format::kStreams), 64};
      if (tiles > 1)
        ahead = {panel + 2 * panel_bytes + panel_bytes / Format::kStreams * tile / tiles, ceil_div(64, tiles)};
      Vec sums[Format::kRows][2];
      with_constant<Format::kRows>(height, [&](auto constant) {
        constexpr int R = constant;
        if constexpr (R <= kPairRows) {
          Format::template tile<R, 2>(from, panel, weight, ahead, sums, 0);
        } else {
          Format::template tile<R, 1>(from, panel, weight, ahead, sums, 0);
          Format::template tile<R, 1>(from, panel + panel_bytes, weight, {ahead.next + panel_bytes, ahead.step}, sums,
                                      1);
        }
      });
      for (i64 r = 0; r < height; ++r) epilogue.finish(sums[r], row[start + r].out, pair);
    }
  });
}

void multiply_all(std::span<const Row> rows, i64 inputs, const Panels& weight, const Epilogue& epilogue) {
  const i64 total = rows.size(), passes = ceil_div(total, kRowsPerPass);
  for (i64 pass = 0; pass < passes; ++pass) {
    const i64 first = total * pass / passes, count = total * (pass + 1) / passes - first;
    if (weight.dtype == DType::i8) {
      multiply<Int8Format>(&rows[first], count, inputs, weight, epilogue);
    } else {
      with_float_type(weight.dtype,
                      [&]<class W>(W*) { multiply<FloatFormat<W>>(&rows[first], count, inputs, weight, epilogue); });
    }
  }
}

}  // namespace

AD_KERNEL(packed_linear) {
  const Tensor& x = args.matrix("x");
  const Tensor& packed = args.tensor();
  const i64 width = args.integer();
  const bool gated = args.integer();
  const float* bias = args.optional_vector("bias", gated ? 2 * width : width);
  const Activation activation = activation_named(args.text());
  const Panels weight(packed, gated ? 2 * round_up(width, kLanes) : width, x.cols());
  Tensor& out = args.output();
  out.resize(DType::f32, x.rows(), width);

  std::vector<Row> rows(x.rows());
  for (i64 r = 0; r < x.rows(); ++r) rows[r] = {x.floats(r), out.floats(r)};
  multiply_all(rows, x.cols(), weight, {width, bias, activation, gated});
}

// Each expert is read once, for all the slots that chose it.
AD_KERNEL(packed_expert_linear) {
  const Tensor& x = args.matrix("x");
  const Operand chosen(args.tensor());
  const Tensor& packed = args.tensor();
  const i64 experts = args.integer(), width = args.integer(), inputs = args.integer(), slots = chosen.width();
  require(experts > 0 && width > 0, "experts and width must be positive");
  const float* bias = args.optional_vector("bias", experts * width);
  const Panels all(packed, experts * round_up(width, 2 * kLanes), inputs);
  require(x.cols() == inputs || x.cols() == slots * inputs, "x must hold one input, or one for each slot");
  const Tensor& out = args.output().resize(DType::f32, rows_of({Operand(x), chosen}), slots * width);

  std::vector<std::vector<Row>> rows(experts);
  for (i64 r = 0; r < x.rows(); ++r) {
    for (i64 slot = 0; slot < slots; ++slot) {
      const Row row{x.floats(r) + (x.cols() == inputs ? 0 : slot * inputs), out.floats(r) + slot * width};
      const i64 expert = index_in(chosen.row(r)[slot], experts);
      if (expert < 0)
        std::fill_n(row.out, width, NAN);
      else if (std::any_of(row.x, row.x + inputs, [](float value) { return value != 0; }))
        rows[expert].push_back(row);
      else if (bias)
        std::copy_n(bias + expert * width, width, row.out);
      else
        std::fill_n(row.out, width, 0.f);
    }
  }
  for (i64 expert = 0; expert < experts; ++expert) {
    Panels own = all;
    own.count /= experts, own.data = all.panel(expert * own.count);
    multiply_all(rows[expert], inputs, own, {width, bias ? bias + expert * width : nullptr, Activation::none, false});
  }
}

}  // namespace ad
