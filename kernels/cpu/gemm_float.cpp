// The GEMM for floating-point weights. Each output is one chain of multiply-adds, held in a register.
#include "gemm.h"
#include "pool.h"

namespace ad {
namespace {

constexpr i64 kAheadAlone = 3584;  // Bytes to fetch ahead in all the streams of a panel that is read alone.

// Fetches weights ahead of their use, `step` bytes further for every cache line that a stream consumes.
struct Prefetcher {
  const char* next;
  i64 step;

  template <int Streams>
  AD_INLINE void advance(i64 stream_bytes) {
    AD_UNROLL
    for (int s = 0; s < Streams; ++s) __builtin_prefetch(next + s * stream_bytes, 0, kFetchesFar ? 2 : 3);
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

#if defined(AD_BF16)
// Bfloat16 weights meet activations that are rounded to bfloat16, two inputs in an instruction. Sums are float32.
struct BFloatDotFormat : FloatFormat<BFloat> {
  struct Staged {
    BFloat x[kStreams][kRun];
  };

  static void stage(const float* x, i64 width, i64 block, i64 blocks, Staged& to) {
    FloatFormat::Staged floats;
    FloatFormat::stage(x, width, block, blocks, floats);
    store(reinterpret_cast<BFloat*>(&to), load(reinterpret_cast<const float*>(&floats)));
  }

  template <int R, int P>
  static void tile(const Staged* x, const char* panel, const Panels& weight, Prefetcher ahead, Vec (*out)[2], int at) {
    constexpr i64 kRunBytes = kRun * kLanes * sizeof(BFloat);
    const i64 half_bytes = weight.panel_bytes() / kStreams;
    Reg sums[R][P] = {};
    for (const char* end = panel + half_bytes; panel < end; panel += kRunBytes, x += R) {
      ahead.wrap<P * kStreams>(end, half_bytes, kRunBytes);
      AD_UNROLL
      for (int turn = 0; turn < kBlock / 2; ++turn) {
        const int half = turn % 2, k = turn / 2 * 2;
        if (!half) ahead.advance<P * kStreams>(half_bytes);
        BitReg w[P];
        AD_UNROLL
        for (int p = 0; p < P; ++p)
          w[p] = read<BitReg>(panel + (p * kStreams + half) * half_bytes + k * kLanes * sizeof(BFloat));
        AD_UNROLL
        for (int r = 0; r < R; ++r) {
          const BitReg pair = BitReg{} + read<uint32_t>(x[r].x[half] + k);
          AD_UNROLL
          for (int p = 0; p < P; ++p) sums[r][p] = _mm512_dpbf16_ps(sums[r][p], (__m512bh)pair, (__m512bh)w[p]);
        }
        asm volatile("" ::: "memory");
      }
    }
    AD_UNROLL
    for (int r = 0; r < R; ++r) {
      AD_UNROLL
      for (int p = 0; p < P; ++p) out[r][at + p].part[0] = sums[r][p];
    }
  }
};
#endif

template <class Format>
void multiply(const GemmRow* row, i64 rows, i64 inputs, const Panels& weight, const Epilogue& epilogue) {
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

}  // namespace

void multiply_floats(std::span<const GemmRow> rows, i64 inputs, const Panels& weight, const Epilogue& epilogue) {
#if defined(AD_BF16)
  if (weight.format.has_bfloat16_products)
    return multiply<BFloatDotFormat>(rows.data(), rows.size(), inputs, weight, epilogue);
#endif
  require(!weight.format.has_bfloat16_products, "this instruction set has no bfloat16 products");
  with_float_type(static_cast<DType>(weight.format.codes),
                  [&]<class W>(W*) { multiply<FloatFormat<W>>(rows.data(), rows.size(), inputs, weight, epilogue); });
}

}  // namespace ad
