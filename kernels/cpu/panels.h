// Packed weights, as `kernels/ops/packing.py` lays them out: panels of 16 outputs, each contiguous along k.
#pragma once

#include "vec.h"
#include "weight_format.h"

namespace ad {

static_assert(kPanel == kLanes);

struct Panels {
  const char* data;
  const WeightFormat& format;
  i64 count, blocks;

  Panels(const Tensor& weight, const char* description, i64 outputs, i64 inputs)
      : data(static_cast<const char*>(weight.data)),
        format(weight_format_of(description)),
        count(weight.shape[0]),
        blocks(weight.shape[1]) {
    const DType dtype = format.is_quantized() ? DType::i8 : static_cast<DType>(format.codes);
    const i64 block_size = format.is_quantized() ? format.block_bytes : kFloatBlock * kPanel;
    require(weight.ndim == 3 && weight.dtype == dtype && weight.shape[2] == block_size,
            "weight is not a packed weight of that format");
    require(outputs >= 0 && count == 2 * ceil_div(outputs, 2 * kPanel),
            "weight was packed for another number of outputs");
    require(inputs > 0 && blocks == ceil_div(inputs, format.block), "weight was packed for another number of inputs");
  }

  i64 panel_bytes() const { return blocks * format.block_bytes; }
  const char* panel(i64 index) const { return data + index * panel_bytes(); }
};

// Sixteen outputs' weights at step k of a floating-point block.
AD_INLINE Vec weights_at(const float* block, int k) { return load(block + k * kLanes); }
AD_INLINE Vec weights_at(const Half* block, int k) { return load(block + k * kLanes); }
AD_INLINE Vec weights_at(const BFloat* block, int k) {
  const BFloat* pairs = block + k / 2 * 2 * kLanes;
  return k % 2 ? load_seconds(pairs) : load_firsts(pairs);
}

}  // namespace ad
