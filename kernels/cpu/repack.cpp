// Moves a checkpoint's floats, codes and scales into panels, as `kernels/ops/packing.py` lays them out.
#include "isa.h"
#include "places.h"
#include "pool.h"
#include "square.h"
#include "weight_format.h"

namespace ad {
namespace {

// One row's blocks, and its lane of the first block of its panel.
struct Lane {
  const char* from;
  char* to;
  i64 blocks, from_block_bytes, to_block_bytes;
};

template <class Value>
void copy_values(Lane lane) {
  for (i64 b = 0; b < lane.blocks; ++b, lane.to += lane.to_block_bytes) {
    for (i64 at = 0; at < lane.from_block_bytes; at += sizeof(Value), lane.from += sizeof(Value))
      write(lane.to + at * kPanel, read<Value>(lane.from));
  }
}

// All the lanes of a panel at once, a square at a time. `first` is that of its first row.
template <class Value>
void copy_panel(Lane first, i64 row_bytes) {
  static_assert(kPanel == kLanes);
  constexpr i64 kSide = kLanes * sizeof(Value), kReadAhead = 512, kWriteAhead = 4096;
  alignas(64) Value square[kSquare];
  for (i64 b = 0; b < first.blocks; ++b) {
    const char* from = first.from + b * first.from_block_bytes;
    char* to = first.to + b * first.to_block_bytes;
    i64 at = 0;
    for (; at + kSide <= first.from_block_bytes; at += kSide) {
      for (i64 r = 0; r < kPanel; ++r) {
        __builtin_prefetch(from + r * row_bytes + at + kReadAhead, 0, 2);
        __builtin_prefetch(to + at * kPanel + r * kSide + kWriteAhead, 1, 2);
        std::memcpy(square + r * kLanes, from + r * row_bytes + at, kSide);
      }
      transpose_square(square);
      std::memcpy(to + at * kPanel, square, sizeof square);
    }
    for (i64 r = 0; r < kPanel; ++r) {
      const i64 left = first.from_block_bytes - at;
      copy_values<Value>({from + r * row_bytes + at, to + at * kPanel + r * sizeof(Value), 1, left, 0});
    }
  }
}

template <int Bits>
void narrow_codes(Lane lane) {
  constexpr uint32_t kLow = 0x0f0f0f0fu, kHigh = ((1u << (Bits - 4)) - 1) * 0x01010101u;
  for (i64 b = 0; b < lane.blocks; ++b, lane.to += lane.to_block_bytes) {
    for (i64 chunk = 0; chunk < lane.from_block_bytes / kChunk; ++chunk, lane.from += kChunk) {
      uint32_t lines[Bits] = {};
      AD_UNROLL
      for (int quad = 0; quad < kChunk / 4; ++quad) {
        const uint32_t codes = read<uint32_t>(lane.from + 4 * quad);
        lines[quad % 4] |= (codes & kLow) << quad / 4 * 4;
        if constexpr (Bits > 4) lines[4 + quad * (Bits - 4) / 8] |= (codes >> 4 & kHigh) << quad * (Bits - 4) % 8;
      }
      AD_UNROLL
      for (int line = 0; line < Bits; ++line) write(lane.to + (chunk * Bits + line) * kLineBytes, lines[line]);
    }
  }
}

// Takes `Run` bytes apart, or `run` if that is 0. A length that the compiler knows becomes a few vector operations.
template <int Run>
void split_runs(const uint8_t* __restrict from, uint8_t* __restrict to, i64 count, i64 run, int bits, int shift) {
  if (Run) run = Run;
  const uint8_t mask = (1 << bits) - 1, kept = (1 << shift) - 1;
  for (const uint8_t* end = to + count; to < end; from += run) {
    for (int low = 0; low < 8; low += bits, to += run) {
      for (i64 i = 0; i < run; ++i) to[i] = (to[i] & kept) | (from[i] >> low & mask) << shift;
    }
  }
}

}  // namespace

AD_KERNEL(fill_lanes) {
  const Tensor &panels = args.tensor(), &rows = args.tensor(), &places = args.indices("places");
  const i64 start = args.integer(), value_bytes = args.integer(), bits = args.integer();
  require(panels.ndim == 3 && panels.dtype == DType::i8, "panels must be a 3-D int8 tensor");
  require(rows.ndim == 3 && rows.dtype == DType::i8 && rows.rows() == places.rows() && rows.cols() == panels.cols(),
          "rows must be an int8 tensor with a row for each place, in the blocks of the panels");
  require(value_bytes == 1 || value_bytes == 2 || value_bytes == 4, "value_bytes must be 1, 2 or 4");
  require(bits == 8 || (bits >= 4 && bits <= 6 && value_bytes == 4), "bits must be 8, or 4 to 6 for words of codes");
  require(rows.shape[2] % (bits == 8 ? value_bytes : kChunk) == 0, "a block must hold whole values or chunks");
  require(start >= 0 && start <= panels.shape[2] - rows.shape[2] * bits / 8 * kPanel, "the values run past a block");
  require_places(places, panels);

  void (*const by_bits[])(Lane) = {narrow_codes<4>, narrow_codes<5>, narrow_codes<6>};
  void (*const by_size[])(Lane) = {copy_values<uint8_t>, copy_values<uint16_t>, copy_values<uint32_t>};
  const auto fill = bits < 8 ? by_bits[bits - 4] : by_size[value_bytes / 2];
  const auto fill_panel = value_bytes == 4 ? copy_panel<uint32_t> : copy_panel<uint16_t>;
  const auto lane_of = [&](i64 r) -> Lane {
    const i64 place = *places.ints(r);
    char* lane = panels.row<char>(place / kPanel) + start + place % kPanel * value_bytes;
    return {rows.row<char>(r), lane, rows.cols(), rows.shape[2], panels.shape[2]};
  };
  parallel_for((rows.rows() + kPanel - 1) / kPanel, rows.rows() * rows.row_stride, [&](i64 task) {
    const i64 first = task * kPanel, end = std::min(first + kPanel, rows.rows());
    const bool has_squares = bits == 8 && value_bytes > 1 && rows.shape[2] >= kLanes * value_bytes;
    if (has_squares && is_whole_panel(places, first)) return fill_panel(lane_of(first), rows.row_stride);
    for (i64 r = first; r < end; ++r) fill(lane_of(r));
  });
}

AD_KERNEL(split_bit_fields) {
  const Tensor &codes = args.tensor(), &blocks = args.tensor();
  const i64 start = args.integer(), bits = args.integer(), run = args.integer(), shift = args.integer();
  require(codes.ndim == 3 && blocks.ndim == 3 && codes.dtype == DType::i8 && blocks.dtype == DType::i8 &&
              codes.rows() == blocks.rows() && codes.cols() == blocks.cols(),
          "codes and blocks must be 3-D int8 tensors with the same rows and blocks");
  require((bits == 1 || bits == 2 || bits == 4) && shift >= 0 && shift <= 8 - bits, "the fields must fit in a byte");
  const i64 count = codes.shape[2];
  require(run > 0 && run <= count && count % (run * 8 / bits) == 0, "a block must hold whole runs");
  require(start >= 0 && start <= blocks.shape[2] - count * bits / 8, "the runs run past a block");

  const auto split = run == 64   ? split_runs<64>
                     : run == 32 ? split_runs<32>
                     : run == 16 ? split_runs<16>
                                 : split_runs<0>;
  parallel_for(codes.rows(), codes.rows() * codes.row_stride, [&](i64 r) {
    for (i64 b = 0; b < codes.cols(); ++b)
      split(blocks.row<uint8_t>(r) + b * blocks.shape[2] + start, codes.row<uint8_t>(r) + b * count, count, run, bits,
            shift);
  });
}

}  // namespace ad
