// Looks rows up in a packed weight, so that a tied output layer needs no second copy.
#include "panels.h"
#include "pool.h"

namespace ad {

static float lane_of(Vec v, i64 lane) {
  float lanes[kLanes];
  store(lanes, v);
  return lanes[lane];
}

static void unpack_row(const Panels& weight, i64 id, float* out, i64 width) {
  const char* panel = weight.panel(id / kLanes);
  const i64 lane = id % kLanes;
  if (weight.dtype == DType::i8) {
    for (i64 start = 0; start < width; start += kInt8Block, panel += kInt8BlockBytes) {
      const int8_t* block = reinterpret_cast<const int8_t*>(panel);
      const float scale = lane_of(scales_of(block), lane);
      for (i64 k = 0; k < std::min(kInt8Block, width - start); ++k)
        out[start + k] = scale * block[(k / 2 * kLanes + lane) * 2 + k % 2];
    }
    return;
  }
  with_float_type(weight.dtype, [&]<class W>(W*) {
    for (i64 k = 0; k < width; ++k) {
      const W* block = reinterpret_cast<const W*>(panel + k / kFloatBlock * weight.block_bytes);
      out[k] = lane_of(weights_at(block, k % kFloatBlock), lane);
    }
  });
}

AD_KERNEL(packed_embedding) {
  const Tensor& ids = args.indices("ids");
  const Tensor& packed = args.tensor();
  const i64 count = args.integer(), width = args.integer();
  const Panels weight(packed, count, width);
  for (i64 i = 0; i < ids.rows(); ++i)
    require(*ids.ints(i) >= 0 && *ids.ints(i) < count, "an id lies outside the table");
  Tensor& out = args.output();
  out.resize(DType::f32, ids.rows(), width);
  parallel_for(ids.rows(), ids.rows() * width * kLanes,
               [&](i64 i) { unpack_row(weight, *ids.ints(i), out.floats(i), width); });
}

}  // namespace ad
