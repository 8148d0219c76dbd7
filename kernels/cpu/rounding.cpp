// Rounds floats into quantised panels, to the very bytes of `quantize` in kernels/quantized_rows.py.
// Sixteen rows are transposed first, so that each lane rounds one output's group and no lane needs another.
#include <limits>
#include <string_view>

#include "cache_elements.h"
#include "places.h"
#include "pool.h"
#include "square.h"

namespace ad {
namespace {

#if defined(AD_AVX512) || defined(AD_AVX2) || defined(AD_NEON)
constexpr bool kFuses = true;  // Whether `fused` rounds only once.
#else
constexpr bool kFuses = false;
#endif

constexpr uint32_t kSign = 0x80000000u;
constexpr float kLeastScale = 0x1p-120f;

AD_INLINE Reg all(float x) { return x - Reg{}; }

// A NaN in the first argument is kept; one in the second is dropped.
template <class Values>
AD_INLINE Values larger(Values a, Values b) {
  return a < b ? b : a;
}
template <class Values>
AD_INLINE Values clamped(Values x, Values least, Values most) {
  const Values raised = larger(x, least);
  return most < raised ? most : raised;
}

// The largest of `Count` integers, as a tree, whose comparisons do not wait for one another.
template <int Count, class At>
AD_INLINE auto largest_of(At at, int first = 0) {
  if constexpr (Count == 1)
    return at(first);
  else
    return larger(largest_of<Count / 2>(at, first), largest_of<Count / 2>(at, first + Count / 2));
}

// Ties go to even. `x` is below 2^22 in size.
AD_INLINE Reg nearest_integer(Reg x) { return x + kRoundingShift - kRoundingShift; }

// A NaN gets the bits that torch gives it on x86.
AD_INLINE Reg nearest_bfloat16(Reg x) {
  const BitReg bits = (BitReg)x;
  return (Reg)((x == x ? bits + 0x7fffu + (bits >> 16 & 1u) : ~BitReg{}) & 0xffff0000u);
}

// The magnitudes of floats have the order of their bits, in which NaN is the largest.
AD_INLINE IntReg magnitude(Reg x) { return (IntReg)((BitReg)x & ~kSign); }

// A block's inputs for 16 rows, transposed in words. A word holds one float32, or two neighbours of 16 bits.
template <class Float, int Inputs>
class Columns {
 public:
  static constexpr i64 kRowBytes = Inputs * sizeof(Float);

  // Zeros follow the `count` inputs that are left.
  AD_INLINE void fill(const Float* const* rows, i64 first, i64 count) {
    if (count >= Inputs) return transpose([&](int r) { return rows[r] + first; });
    Float padded[kPanel][Inputs] = {};
    for (int r = 0; r < kPanel; ++r) std::copy_n(rows[r] + first, count, padded[r]);
    transpose([&](int r) { return padded[r]; });
  }

  // The inputs of the rows from `lane` on.
  AD_INLINE void widen(int lane, Reg* x) const {
    AD_UNROLL
    for (int k = 0; k < Inputs; k += kPerWord) {
      const BitReg words = read<BitReg>(words_ + k / kPerWord * kLanes + lane);
      if constexpr (std::is_same_v<Float, float>) {
        x[k] = (Reg)words;
      } else if constexpr (std::is_same_v<Float, BFloat>) {
        x[k] = (Reg)(words << 16);
        x[k + 1] = (Reg)(words & 0xffff0000u);
      } else {
        x[k] = from_half(__builtin_convertvector(words, NarrowReg));
        x[k + 1] = from_half(__builtin_convertvector(words >> 16, NarrowReg));
      }
    }
  }

 private:
  static constexpr int kPerWord = 4 / sizeof(Float), kSquares = Inputs / kPerWord / kLanes;

  template <class Row>
  AD_INLINE void transpose(Row row) {
    for (int s = 0; s < kSquares; ++s) {
      uint32_t* square = words_ + s * kSquare;
      AD_UNROLL
      for (int r = 0; r < kPanel; ++r) std::memcpy(square + r * kLanes, row(r) + s * kLanes * kPerWord, kLineBytes);
      transpose_square(square);
    }
  }

  alignas(64) uint32_t words_[kSquares * kSquare];
};

// Writes the lines of 8-bit codes. `code` gives each in the low byte of a lane.
template <int Inputs, class Code>
AD_INLINE void write_bytes(char* lines, const Reg* x, Code code) {
  AD_UNROLL
  for (int quad = 0; quad < Inputs / 4; ++quad) {
    BitReg word = {};
    AD_UNROLL
    for (int i = 0; i < 4; ++i) word |= (code(x[4 * quad + i]) & 0xffu) << 8 * i;
    write(lines + quad * kLineBytes, word);
  }
}

AD_INLINE void write_bfloat16(char* field, int lane, Reg exact) {
  write(field + 2 * lane, __builtin_convertvector((BitReg)exact >> 16, NarrowReg));
}

// Each format has the `round` that writes one group of the rows from `lane` on into their block.

struct Int8 {
  static constexpr std::string_view kFormat = "uint8,zero=128,group=64,block=64,scale=bfloat16";
  static constexpr int kGroup = 64, kHeaderBytes = 2 * kPanel, kBlockBytes = kHeaderBytes + kGroup * kPanel;

  AD_INLINE void round(const Reg* x, int lane, char* block) const {
    const IntReg top = largest_of<kGroup>([&](int k) { return magnitude(x[k]); });
    const Reg scale = nearest_bfloat16((Reg)top / 127), divisor = larger(scale, all(1e-37f));
    write_bfloat16(block, lane, scale);
    // No clamp is needed: rounding takes at most a 256th off the scale, so quotients stay under 127.5. NaN becomes 0.
    write_bytes<kGroup>(block + kHeaderBytes + 4 * lane, x, [&](Reg value) {
      const Reg shifted = value / divisor + (kRoundingShift + 128);
      return shifted == shifted ? (BitReg)shifted : BitReg{};
    });
  }
};

struct Int4 {
  static constexpr std::string_view kFormat = "uint4,scale=bfloat16,zero_points";
  static constexpr int kGroup = 32, kHeaderBytes = 3 * kPanel, kBlockBytes = kHeaderBytes + kGroup * kPanel / 2;

  struct Grid {
    Reg scale, zero_point;
  };

  static AD_INLINE Grid grid_for(Reg low, Reg high, float share) {
    const Reg scale = larger(nearest_bfloat16((high - low) * share / 15), all(kLeastScale));
    const Reg zero_point = nearest_integer(7.5f - (high + low) * 0.5f / scale);
    return {scale, clamped(zero_point, Reg{}, all(15))};
  }

  // The sum has the order of torch's on x86, which decides between grids that are almost equally good.
  //
  // A reciprocal errs by less than the step between floats, and a scale is so short that the points halfway between
  // codes are floats. So an unrounded product lies on the quotient's side of each, but for a tie, where both err alike.
  static AD_INLINE Reg squared_error(const Reg* x, Grid grid) {
    const Reg least = kRoundingShift - grid.zero_point, most = least + 15, reciprocal = 1 / grid.scale;
    const auto squared = [&](int k) {
      const Reg shifted = kFuses ? fused(x[k], reciprocal, all(kRoundingShift)) : x[k] / grid.scale + kRoundingShift;
      const Reg steps = clamped(shifted, least, most) - kRoundingShift;
      const Reg error = fused(steps, grid.scale, -x[k]);  // The product is exact, so fusing it changes nothing.
      return error * error;
    };
    Reg total = {};
    AD_UNROLL
    for (int k = 0; k < 8; ++k) total += squared(k) + squared(k + 8) + squared(k + 16) + squared(k + 24);
    return total;
  }

  AD_INLINE void round(const Reg* x, int lane, char* block) const {
    // As signed integers, the largest bits are the highest float's, and as unsigned ones the lowest's, or a NaN's.
    const IntReg high = larger(IntReg{}, largest_of<kGroup>([&](int k) { return (IntReg)x[k]; }));
    const BitReg low = larger(BitReg{} + kSign, largest_of<kGroup>([&](int k) { return (BitReg)x[k]; }));
    const auto grid_at = [&](float share) { return grid_for((Reg)low, (Reg)high, share); };
    Grid best = grid_at(1);
    const Grid narrower[] = {grid_at(0.95f), grid_at(0.9f)};
    Reg least_error = squared_error(x, best);
    AD_UNROLL
    for (const Grid& grid : narrower) {
      const Reg error = squared_error(x, grid);
      const IntReg is_better = error < least_error;
      best = {is_better ? grid.scale : best.scale, is_better ? grid.zero_point : best.zero_point};
      least_error = is_better ? error : least_error;
    }

    typedef uint8_t Bytes __attribute__((vector_size(kRegLanes)));
    write_bfloat16(block, lane, best.scale);
    // A group that holds an infinity or a NaN has a NaN for its zero point. That and all its codes become 0.
    const IntReg most = (best.zero_point == best.zero_point) & 15;
    const BitReg zero_point = (BitReg)(best.zero_point + kRoundingShift) & (BitReg)most;
    const BitReg to_code = zero_point - (BitReg)all(kRoundingShift);
    write(block + 2 * kPanel + lane, __builtin_convertvector(__builtin_convertvector(zero_point, NarrowReg), Bytes));
    BitReg lines[4] = {};
    AD_UNROLL
    for (int quad = 0; quad < kGroup / 4; ++quad) {
      AD_UNROLL
      for (int i = 0; i < 4; ++i) {
        const BitReg code = (BitReg)(x[4 * quad + i] / best.scale + kRoundingShift) + to_code;
        lines[quad % 4] |= (BitReg)clamped((IntReg)code, IntReg{}, most) << (8 * i + quad / 4 * 4);
      }
    }
    for (int line = 0; line < 4; ++line) write(block + kHeaderBytes + line * kLineBytes + 4 * lane, lines[line]);
  }
};

struct Float8 {
  static constexpr std::string_view kFormat = "e4m3,group=128,block=128,scale=float32,scaled_by_row";
  static constexpr int kGroup = 128, kHeaderBytes = 4 * kPanel, kBlockBytes = kHeaderBytes + kGroup * kPanel;

  float scales[kPanel];
  bool is_finite = true;

  template <class Float>
  void measure(const Float* const* rows, i64 inputs) {
    using Bits = std::conditional_t<sizeof(Float) == 4, int32_t, int16_t>;
    for (int r = 0; r < kPanel; ++r) {
      Bits top = 0;
      for (i64 k = 0; k < inputs; ++k)
        top = std::max<Bits>(top, read<Bits>(rows[r] + k) & std::numeric_limits<Bits>::max());
      const Float lanes[kRegLanes] = {read<Float>(&top)};
      const float size = load_part(lanes)[0];
      scales[r] = std::isnan(size) ? NAN : std::max(size / 448, kLeastScale);
      is_finite &= std::isfinite(size);
    }
  }

  AD_INLINE void round(const Reg* x, int lane, char* block) const {
    const Reg scale = read<Reg>(scales + lane);
    write(block + 4 * lane, scale);
    char* lines = block + kHeaderBytes + 4 * lane;
    if (is_finite) return write_bytes<kGroup>(lines, x, [&](Reg value) { return to_fp8(value / scale); });
    // A NaN has the sign that x86 gives it: its own, or a minus for infinity over infinity.
    write_bytes<kGroup>(lines, x, [&](Reg value) {
      const Reg quotient = value / scale;
      const BitReg sign = value == value ? (BitReg)(scale == scale) : (BitReg)value >> 24;
      return quotient == quotient ? to_fp8(quotient) : sign | 0x7fu;
    });
  }
};

// Copies one output's scale, zero point and codes between two blocks.
void copy_lane(const WeightFormat& format, const char* from, i64 from_lane, char* to, i64 to_lane) {
  const auto copy = [&](i64 start, i64 bytes) {
    std::memcpy(to + start + to_lane * bytes, from + start + from_lane * bytes, bytes);
  };
  copy(format.scale.start, format.scale.value_bytes());
  copy(format.offset.start, format.offset.value_bytes());
  for (i64 line = format.header_bytes; line < format.block_bytes; line += kLineBytes) copy(line, 4);
}

// Rounds up to 16 rows from `first` on. Unless they are a whole panel, each block goes to its places lane by lane.
template <class Rounding, class Float>
void round_rows(const Tensor& panels, const Tensor& rows, const Tensor& places, const WeightFormat& format, i64 first) {
  constexpr int kGroup = Rounding::kGroup;
  const i64 count = std::min<i64>(kPanel, rows.rows() - first), inputs = rows.cols();
  const bool is_panel = is_whole_panel(places, first);
  const Float* sources[kPanel];
  for (i64 r = 0; r < kPanel; ++r) sources[r] = rows.row<Float>(first + std::min(r, count - 1));
  const auto block_of = [&](i64 r, i64 b) {
    return panels.row<char>(*places.ints(first + r) / kPanel) + b * Rounding::kBlockBytes;
  };

  Rounding rounding;
  if constexpr (std::is_same_v<Rounding, Float8>) rounding.measure(sources, inputs);
  Columns<Float, kGroup> columns;
  alignas(64) char spare[Rounding::kBlockBytes];
  const char* ahead = reinterpret_cast<const char*>(sources[count - 1] + inputs);
  for (i64 b = 0; b < panels.cols(); ++b) {
    // The next rows are fetched in the order in which they lie, which memory serves faster than 16 streams.
    AD_UNROLL
    for (i64 at = 0; at < kPanel * columns.kRowBytes; at += 64, ahead += 64) __builtin_prefetch(ahead, 0, 2);
    char* block = is_panel ? block_of(0, b) : spare;
    AD_UNROLL
    for (i64 at = 0; at < Rounding::kBlockBytes; at += 64) __builtin_prefetch(block + 4096 + at, 1, 2);
    columns.fill(sources, b * kGroup, inputs - b * kGroup);
    for (int lane = 0; lane < kPanel; lane += kRegLanes) {
      Reg x[kGroup];
      columns.widen(lane, x);
      rounding.round(x, lane, block);
    }
    for (i64 r = 0; !is_panel && r < count; ++r)
      copy_lane(format, spare, r, block_of(r, b), *places.ints(first + r) % kPanel);
  }
}

}  // namespace

AD_KERNEL(round_into_panels) {
  const Tensor &panels = args.tensor(), &rows = args.tensor(), &places = args.indices("places");
  const char* description = args.text();
  const WeightFormat& format = weight_format_of(description);
  require(rows.ndim == 2 && rows.rows() == places.rows(), "rows must be a matrix with a row for each place");
  require(panels.dtype == DType::i8, "panels must be an int8 tensor");
  require_shape(panels, "panels", {-1, ceil_div(rows.cols(), format.block), format.block_bytes});
  require_places(places, panels);

  with_float_type(rows.dtype, [&]<class Float>(Float*) {
    const auto round = description == Int8::kFormat     ? round_rows<Int8, Float>
                       : description == Int4::kFormat   ? round_rows<Int4, Float>
                       : description == Float8::kFormat ? round_rows<Float8, Float>
                                                        : nullptr;
    require(round, "weight_format must be that of int8, int4 or fp8");
    parallel_for(ceil_div(rows.rows(), kPanel), rows.rows() * rows.cols() * 4,
                 [&](i64 task) { round(panels, rows, places, format, task * kPanel); });
  });
}

}  // namespace ad
