// Looks rows up in a packed weight, so that a tied output layer needs no second copy.
#include <vector>

#include "decode.h"
#include "pool.h"

namespace ad {
namespace {

// Neighbouring ids whose rows lie in the lanes of one register, so that they are decoded together.
struct Run {
  const Tensor &ids, &out;
  i64 first, end;

  i64 panel() const { return *ids.ints(first) / kPanel; }
  int part() const { return *ids.ints(first) % kPanel / kRegLanes; }

  // Takes the register for each column from `start` on.
  template <class Decode>
  AD_INLINE void fill(i64 start, i64 count, Decode decode) const {
    for (i64 done = 0; done < count; done += kChunk) {
      const int length = std::min<i64>(kChunk, count - done);
      float columns[kChunk][kRegLanes];
      for (int k = 0; k < length; ++k) write(columns[k], decode(done + k));
      for (i64 i = first; i < end; ++i) {
        const int lane = *ids.ints(i) % kRegLanes;
        float* row = out.floats(i) + start + done;
        for (int k = 0; k < length; ++k) row[k] = columns[k][lane];
      }
    }
  }
};

template <class W>
void unpack_floats(const Panels& weight, const Run& run, i64 width) {
  const W* panel = reinterpret_cast<const W*>(weight.panel(run.panel()));
  const int part = run.part();
  run.fill(0, width, [&](uint64_t k) {
    return weights_at(panel + k / kFloatBlock * kFloatBlock * kPanel, k % kFloatBlock).part[kParts > 1 ? part : 0];
  });
}

// What the code of input k stands for, before any scale.
template <Codes C>
Reg values_at(const WeightFormat& format, const char* chunk, int k) {
  if constexpr (!has_integer_values(C)) return floats_at<C>(chunk, k / 4, k % 4);
  return to_floats((IntReg)(bytes_at<C>(chunk, k / 4) >> k % 4 * 8 & 255) - byte_zero(format)) * byte_step(C);
}

template <Codes C>
void dequantize(const Panels& weight, const Run& run, i64 width) {
  const WeightFormat& format = weight.format;
  const int part = run.part(), first_lane = part * kRegLanes, group_size = format.group;
  const char* block = weight.panel(run.panel());
  SpanScales span;
  for (i64 start = 0; start < width; start += format.block, block += format.block_bytes) {
    span.decode(format, block, 1);
    run.fill(start, std::min(format.block, width - start), [&](int k) {
      const auto of_group = [&](const Vec* groups) { return groups[k / group_size].part[part]; };
      const char* chunk = block + format.header_bytes + k / kChunk * bits_of(C) * kLineBytes + 4 * first_lane;
      Reg values = values_at<C>(format, chunk, k % kChunk);
      if (format.has_zero_points) values -= of_group(span.offsets);
      values *= of_group(span.scales);
      if (format.offset && !format.has_zero_points) values += of_group(span.offsets);
      return values;
    });
  }
}

}  // namespace

AD_KERNEL(packed_embedding) {
  const Tensor& ids = args.indices("ids");
  const Tensor& packed = args.tensor();
  const char* format = args.text();
  const i64 count = args.integer(), width = args.integer();
  const Panels weight(packed, format, count, width);
  for (i64 i = 0; i < ids.rows(); ++i)
    require(*ids.ints(i) >= 0 && *ids.ints(i) < count, "an id lies outside the table");
  Tensor& out = args.output();
  out.resize(DType::f32, ids.rows(), width);

  void (*unpack_run)(const Panels&, const Run&, i64) = nullptr;
  if (weight.format.is_quantized())
    with_codes(weight.format.codes, [&](auto codes) { unpack_run = dequantize<decltype(codes)::value>; });
  else
    with_float_type(packed.dtype, [&]<class W>(W*) { unpack_run = unpack_floats<W>; });
  std::vector<Run> runs;
  for (i64 i = 0; i < ids.rows(); ++i) {
    if (!i || *ids.ints(i) / kRegLanes != *ids.ints(i - 1) / kRegLanes) runs.push_back({ids, out, i, i});
    ++runs.back().end;
  }
  parallel_for(runs.size(), ids.rows() * width * kLanes, [&](i64 i) { unpack_run(weight, runs[i], width); });
}

}  // namespace ad
