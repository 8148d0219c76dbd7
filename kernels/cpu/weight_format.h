// How a packed weight stores its values. `kernels/weight_format.py` defines the fields, and writes the text parsed
// here.
#pragma once

#include "../common/tensor.h"

namespace ad {

enum class Codes { float32, float16, bfloat16, uint4, uint5, uint6, uint8, iq4, e2m1, nf4, e4m3 };
enum class ScaleType { none, float32, float16, bfloat16, int8, uint8, e4m3, e8m0 };

constexpr int kPanel = 16;       // Outputs.
constexpr int kChunk = 32;       // The inputs whose codes are packed together.
constexpr int kFloatBlock = 16;  // The inputs in one block of a floating-point panel.
constexpr int kSpan = 256;       // The inputs whose scales are decoded together. Every size of block divides it.
constexpr int kLineBytes = 4 * kPanel;

constexpr int bits_of(Codes codes) {
  switch (codes) {
    case Codes::float32:
      return 32;
    case Codes::float16:
    case Codes::bfloat16:
      return 16;
    case Codes::uint8:
    case Codes::e4m3:
      return 8;
    case Codes::uint6:
      return 6;
    case Codes::uint5:
      return 5;
    default:
      return 4;
  }
}

// One field of a block's header: a value for each output, once or for each group.
struct ScaleField {
  ScaleType type = ScaleType::none;
  i64 start = 0;  // In bytes.

  i64 value_bytes() const {
    if (type == ScaleType::float32) return 4;
    return type == ScaleType::float16 || type == ScaleType::bfloat16 ? 2 : type != ScaleType::none;
  }
  explicit operator bool() const { return type != ScaleType::none; }
};

struct WeightFormat {
  Codes codes = Codes::float32;
  i64 zero = 0, group = kChunk, block = kChunk;
  bool has_zero_points = false;  // They take the place of `offset`.
  bool divides = false;
  bool has_bfloat16_products = false;
  ScaleField block_scale, block_offset, scale, offset;
  i64 groups_per_block = 0, header_bytes = 0, block_bytes = 0;

  bool is_quantized() const { return bits_of(codes) <= 8; }
};

// Parses a description once, and throws if it is not valid.
const WeightFormat& weight_format_of(const char* description);

}  // namespace ad
