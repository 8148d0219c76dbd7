// Packed weights, as `kernels/ops/packing.py` lays them out: panels of 16 outputs, each contiguous along k.
#pragma once

#include "vec.h"

namespace ad {

constexpr i64 kFloatBlock = 16;  // Values of k in one block of a floating-point panel...
constexpr i64 kInt8Block = 64;   // ...and of an int8 panel, whose blocks end in a scale per output.
constexpr i64 kInt8BlockBytes = kInt8Block * kLanes + kLanes * sizeof(BFloat);

struct Panels {
  const char* data;
  DType dtype;
  i64 count, blocks, block_bytes;

  Panels(const Tensor& weight, i64 outputs, i64 inputs)
      : data(static_cast<const char*>(weight.data)),
        dtype(weight.dtype),
        count(weight.shape[0]),
        blocks(weight.shape[1]) {
    const bool quantised = dtype == DType::i8;
    const i64 block_size = quantised ? kInt8BlockBytes : kFloatBlock * kLanes;
    require(weight.ndim == 3 && dtype != DType::i64 && weight.shape[2] == block_size, "weight is not a packed weight");
    require(outputs >= 0 && count == 2 * ceil_div(outputs, 2 * kLanes),
            "weight was packed for another number of outputs");
    require(inputs > 0 && blocks == ceil_div(inputs, quantised ? kInt8Block : kFloatBlock),
            "weight was packed for another number of inputs");
    block_bytes = block_size * (quantised ? 1 : dtype == DType::f32 ? 4 : 2);
  }

  i64 panel_bytes() const { return blocks * block_bytes; }
  const char* panel(i64 index) const { return data + index * panel_bytes(); }
};

// Sixteen outputs' weights at step k of a block.
AD_INLINE Vec weights_at(const float* block, int k) { return load(block + k * kLanes); }
AD_INLINE Vec weights_at(const Half* block, int k) { return load(block + k * kLanes); }
AD_INLINE Vec weights_at(const BFloat* block, int k) {
  const BFloat* pairs = block + k / 2 * 2 * kLanes;
  return k % 2 ? load_seconds(pairs) : load_firsts(pairs);
}

AD_INLINE Vec scales_of(const int8_t* block) {
  return load(reinterpret_cast<const BFloat*>(block + kInt8Block * kLanes));
}

}  // namespace ad
