// The GEMM for quantised weights. A chunk of 32 inputs is unpacked into registers once, and then meets every row, so
// each row adds the same time, and the first few hide behind the reading of the weights.
#include "decode.h"
#include "gemm.h"
#include "pool.h"

namespace ad {
namespace {

constexpr int kPairRegs = 2 * kParts;  // The registers of outputs in a pair of panels.
constexpr i64 kBytesAhead = kFetchesFar ? 2048 : 1024;

// A row's sums for a pair of panels.
union Sums {
  Vec panels[2];
  Reg regs[kPairRegs];
};

// A chunk's codes and scales for one register of outputs. An offset is added to each of its group's weights.
template <int Groups>
struct Column {
  const char* codes;
  Reg scales[Groups], offsets[Groups];
};

// Integer weights meet activations that are rounded to 8 bits, with a scale for each row and chunk.
template <Codes C, int Groups, bool HasOffsets>
struct IntegerProducts {
  static constexpr int kGroups = Groups, kQuads = kChunk / 4 / Groups;
  static constexpr bool kHasOffsets = HasOffsets;
  using Weights = ByteWeights<largest_byte(C), kQuads>;
  static constexpr int kColumns = kVectorRegisters >= 4 * Groups * Weights::kRegisters ? 2 : 1;

  struct Staged {
    int8_t x[kChunk];
    float scale;
    int32_t zero_terms[Groups];  // What the weights' zero takes from each group's dot product.
    float sums[Groups];          // Of the rounded activations.
  };

  static void stage(const float* x, i64 remaining, const WeightFormat& format, Staged& to) {
    const Vec halves[2] = {load(x, remaining), load(x + kLanes, remaining - kLanes)};
    IntReg peaks{};  // As integers, NaN and infinity are the largest, and so reach the scale and the row's results.
    AD_UNROLL
    for (int i = 0; i < kPairRegs; ++i) peaks = larger(peaks, (IntReg)abs(halves[i / kParts]).part[i % kParts]);
    const float peak = std::max(((Reg)reduce_lanes(peaks, larger))[0], 1e-30f), scale = peak / 127;
    to.scale = scale * byte_step(C);

    IntReg totals[Groups] = {};
    AD_UNROLL
    for (int i = 0; i < kPairRegs; ++i) {
      const Reg shifted = halves[i / kParts].part[i % kParts] * (127 / peak) + kRoundingShift;
      const IntReg rounded = (IntReg)((BitReg)shifted << 24) >> 24;
      store_as_bytes(to.x + i * kRegLanes, rounded);
      totals[i * Groups / kPairRegs] += rounded;
    }
    AD_UNROLL
    for (int g = 0; g < Groups; ++g) {
      const int32_t total = reduce_lanes(totals[g], [](IntReg a, IntReg b) { return a + b; })[0];
      to.zero_terms[g] = (Weights::kShift - byte_zero(format)) * total;
      to.sums[g] = scale * total;
    }
  }

  static AD_INLINE void multiply(const Column<Groups>* columns, const Staged* x, i64 rows, Sums* sums, int first) {
    Weights weights[kColumns][Groups];
    AD_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      AD_UNROLL
      for (int quad = 0; quad < Groups * kQuads; ++quad)
        weights[c][quad / kQuads].set(quad % kQuads, bytes_at<C>(columns[c].codes, quad));
    }
    const Staged* end = x + rows;
    do {
      Reg totals[kColumns];
      AD_UNROLL
      for (int c = 0; c < kColumns; ++c) totals[c] = sums->regs[first + c];
      AD_UNROLL
      for (int g = 0; g < Groups; ++g) {
        IntReg quads[kQuads];
        AD_UNROLL
        for (int quad = 0; quad < kQuads; ++quad)
          quads[quad] = IntReg{} + read<int32_t>(x->x + 4 * (g * kQuads + quad));
        const bool has_zero = !HasOffsets || Weights::kShift;
        AD_UNROLL
        for (int c = 0; c < kColumns; ++c) {
          const IntReg dot = weights[c][g].add_dot(IntReg{} + (has_zero ? x->zero_terms[g] : 0), quads);
          totals[c] = fused(to_floats(dot), columns[c].scales[g] * x->scale, totals[c]);
          if (HasOffsets) totals[c] = fused(columns[c].offsets[g], x->sums[g] - Reg{}, totals[c]);
        }
      }
      AD_UNROLL
      for (int c = 0; c < kColumns; ++c) sums->regs[first + c] = totals[c];
    } while (++sums, ++x < end);
  }
};

// NF4's and FP8's values are not small integers, so they meet the activations as they are, eight inputs at a time.
template <Codes C, int Groups>
struct FloatProducts {
  static constexpr int kGroups = Groups, kRun = 8, kColumns = kVectorRegisters >= 4 * kRun ? 2 : 1;
  static constexpr bool kHasOffsets = false;

  struct Staged {
    float x[kChunk];
  };

  static void stage(const float* x, i64 remaining, const WeightFormat&, Staged& to) {
    for (int k = 0; k < kChunk; k += kLanes) store(to.x + k, load(x + k, remaining - k));
  }

  static AD_INLINE void multiply(const Column<Groups>* columns, const Staged* x, i64 rows, Sums* sums, int first) {
    AD_UNROLL
    for (int start = 0; start < kChunk; start += kRun) {
      Reg weights[kColumns][kRun];
      AD_UNROLL
      for (int i = 0; i < kColumns * kRun; ++i)
        weights[i / kRun][i % kRun] = floats_at<C>(columns[i / kRun].codes, start + i % kRun);
      for (i64 r = 0; r < rows; ++r) {
        Reg dots[kColumns] = {};
        AD_UNROLL
        for (int k = 0; k < kRun; ++k) {
          AD_UNROLL
          for (int c = 0; c < kColumns; ++c) dots[c] = fused(weights[c][k], x[r].x[start + k] - Reg{}, dots[c]);
        }
        AD_UNROLL
        for (int c = 0; c < kColumns; ++c) {
          Reg& total = sums[r].regs[first + c];
          total = fused(dots[c], columns[c].scales[start * Groups / kChunk], total);
        }
      }
    }
  }
};

// Fetches both panels of a pair ahead of their use, and then goes on to the next pair.
AD_INLINE void fetch_ahead(const char* pair, i64 panel_bytes, i64 offset, int lines) {
  const i64 ahead = offset + kBytesAhead;
  const char* next = pair + ahead + (ahead >= panel_bytes ? panel_bytes : 0);
  AD_UNROLL
  for (int line = 0; line < lines; ++line) {
    __builtin_prefetch(next + line * 64);
    __builtin_prefetch(next + line * 64 + panel_bytes);
  }
}

template <Codes C, class Products>
void multiply_pair(const typename Products::Staged* x, i64 rows, const Panels& weight, i64 pair, Sums* sums) {
  constexpr int kGroups = Products::kGroups, kColumns = Products::kColumns, kChunkBytes = bits_of(C) * kLineBytes;
  const WeightFormat format = weight.format;  // A copy, which the stores to `sums` cannot change.
  const char* panels = weight.panel(2 * pair);
  const i64 panel_bytes = weight.panel_bytes(), chunks = format.block / kChunk;
  const i64 chunks_per_group = ceil_div(format.group, kChunk), bytes_per_chunk = format.block_bytes / chunks;
  std::fill_n(sums, rows, Sums{});

  for (i64 block = 0; block < panel_bytes; block += format.block_bytes) {
    BlockScales scales[kPairRegs];
    AD_UNROLL
    for (int i = 0; i < kPairRegs; ++i)
      scales[i] = BlockScales(format, panels + i / kParts * panel_bytes + block, i % kParts * kRegLanes);
    for (i64 chunk = 0, group = 0, chunks_left = chunks_per_group; chunk < chunks; ++chunk, x += rows) {
      fetch_ahead(panels, panel_bytes, block + chunk * bytes_per_chunk, bits_of(C) + 1);
      const char* codes = panels + block + format.header_bytes + chunk * kChunkBytes;
      _Pragma("GCC unroll 1") for (int first = 0; first < kPairRegs; first += kColumns) {
        Column<kGroups> columns[kColumns];
        AD_UNROLL
        for (int c = 0; c < kColumns; ++c) {
          const int i = first + c;
          columns[c].codes = codes + i / kParts * panel_bytes + i % kParts * kRegBytes;
          AD_UNROLL
          for (int g = 0; g < kGroups; ++g) {
            const Reg scale = columns[c].scales[g] = scales[i].scale(format, group + g);
            if (!Products::kHasOffsets) continue;
            const Reg offset = scales[i].offset(format, group + g);
            columns[c].offsets[g] = format.has_zero_points ? -offset * scale : offset;
          }
        }
        Products::multiply(columns, x, rows, sums, first);
      }
      if (--chunks_left == 0) {
        chunks_left = chunks_per_group;
        group += kGroups;
      }
    }
  }
}

template <Codes C, class Products>
void multiply(std::span<const Row> row, i64 inputs, const Panels& weight, const Epilogue& epilogue) {
  using Staged = typename Products::Staged;
  const i64 rows = row.size(), chunks = weight.blocks * weight.format.block / kChunk;
  constexpr i64 kChunksPerTask = 8;

  static thread_local Scratch scratch;
  Staged* staged = scratch.reserve<Staged>(chunks * rows);
  parallel_for(ceil_div(chunks, kChunksPerTask), rows * inputs * 2, [&](i64 task) {
    for (i64 r = 0; r < rows; ++r) {
      for (i64 chunk = task * kChunksPerTask; chunk < std::min((task + 1) * kChunksPerTask, chunks); ++chunk) {
        const i64 k = std::min(chunk * kChunk, inputs);
        Products::stage(row[r].x + k, inputs - k, weight.format, staged[chunk * rows + r]);
      }
    }
  });

  parallel_for(weight.count / 2, rows * weight.count * kPanel * inputs, [&](i64 pair) {
    Sums sums[kMaxQuantizedRows];
    multiply_pair<C, Products>(staged, rows, weight, pair, sums);
    for (i64 r = 0; r < rows; ++r) epilogue.finish(sums[r].panels, row[r].out, pair);
  });
}

}  // namespace

void multiply_quantized(std::span<const Row> rows, i64 inputs, const Panels& weight, const Epilogue& epilogue) {
  with_codes(weight.format.codes, [&](auto codes) {
    with_constant<2>(ceil_div(kChunk, weight.format.group), [&](auto groups) {
      constexpr Codes C = decltype(codes)::value;
      constexpr int Groups = groups;
      if constexpr (!has_integer_values(C)) {
        multiply<C, FloatProducts<C, Groups>>(rows, inputs, weight, epilogue);
      } else if (weight.format.offset) {
        if constexpr (C <= Codes::uint8) multiply<C, IntegerProducts<C, Groups, true>>(rows, inputs, weight, epilogue);
      } else {
        multiply<C, IntegerProducts<C, Groups, false>>(rows, inputs, weight, epilogue);
      }
    });
  });
}

}  // namespace ad
