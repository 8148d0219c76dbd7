// Sixteen floats, whatever the register width, so that every instruction set sums in the same order.
// A row's tail goes through the same vector code as its body: there is no scalar path to round differently.
#pragma once

#include "isa.h"

namespace ad {

constexpr int kLanes = 16;
constexpr int kParts = kLanes / kRegLanes;

struct Vec {
  Reg part[kParts];
};

#define AD_EACH_PART(expression)                                \
  Vec result;                                                   \
  AD_UNROLL                                                     \
  for (int i = 0; i < kParts; ++i) result.part[i] = expression; \
  return result

AD_INLINE Vec splat(float x) { AD_EACH_PART(x - Reg{}); }
AD_INLINE Vec operator+(Vec a, Vec b) { AD_EACH_PART(a.part[i] + b.part[i]); }
AD_INLINE Vec operator-(Vec a, Vec b) { AD_EACH_PART(a.part[i] - b.part[i]); }
AD_INLINE Vec operator*(Vec a, Vec b) { AD_EACH_PART(a.part[i] * b.part[i]); }
AD_INLINE Vec operator/(Vec a, Vec b) { AD_EACH_PART(a.part[i] / b.part[i]); }
AD_INLINE Vec fma(Vec a, Vec b, Vec c) { AD_EACH_PART(fused(a.part[i], b.part[i], c.part[i])); }
AD_INLINE Vec abs(Vec a) { AD_EACH_PART((Reg)((BitReg)a.part[i] & 0x7fffffffu)); }
AD_INLINE Vec where_less(Vec a, Vec b, Vec yes, Vec no) {
  AD_EACH_PART(a.part[i] < b.part[i] ? yes.part[i] : no.part[i]);
}
// A NaN in the first argument is kept; one in the second is dropped.
AD_INLINE Vec max(Vec a, Vec b) { return where_less(a, b, b, a); }
AD_INLINE Vec min(Vec a, Vec b) { return where_less(b, a, b, a); }

AD_INLINE Reg load_part(const float* p) { return read<Reg>(p); }
AD_INLINE Reg load_part(const Half* p) { return from_half(read<NarrowReg>(p)); }
AD_INLINE Reg load_part(const BFloat* p) { return (Reg)(__builtin_convertvector(read<NarrowReg>(p), BitReg) << 16); }

template <class T>
AD_INLINE Vec load(const T* p) {
  AD_EACH_PART(load_part(p + i * kRegLanes));
}

// The first and the second of each of sixteen bfloat16 pairs.
AD_INLINE Vec load_firsts(const BFloat* p) { AD_EACH_PART((Reg)(read<BitReg>(p + 2 * i * kRegLanes) << 16)); }
AD_INLINE Vec load_seconds(const BFloat* p) { AD_EACH_PART((Reg)(read<BitReg>(p + 2 * i * kRegLanes) & 0xffff0000u)); }

AD_INLINE void store(float* p, Vec v) {
  AD_UNROLL
  for (int i = 0; i < kParts; ++i) write(p + i * kRegLanes, v.part[i]);
}
AD_INLINE void store(Half* p, Vec v) {
  AD_UNROLL
  for (int i = 0; i < kParts; ++i) write(p + i * kRegLanes, to_half(v.part[i]));
}
AD_INLINE void store(BFloat* p, Vec v) {
  AD_UNROLL
  for (int i = 0; i < kParts; ++i) {
    const BitReg bits = (BitReg)v.part[i];
    const BitReg nearest = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
    write(p + i * kRegLanes, __builtin_convertvector(v.part[i] == v.part[i] ? nearest : BitReg{} + 0x7fc0u, NarrowReg));
  }
}

// Loads and stores for when fewer than sixteen values may remain.
AD_INLINE Vec load(const float* p, i64 remaining, float padding = 0) {
  if (remaining >= kLanes) return load(p);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < remaining ? p[i] : padding;
  return load(lanes);
}

AD_INLINE void store(float* p, Vec v, i64 remaining) {
  if (remaining >= kLanes) return store(p, v);
  float lanes[kLanes];
  store(lanes, v);
  for (int i = 0; i < remaining; ++i) p[i] = lanes[i];
}

template <class Combine>
AD_INLINE float reduce(Vec v, Combine combine) {
  float lanes[kLanes];
  store(lanes, v);
  AD_UNROLL
  for (int width = kLanes / 2; width > 0; width /= 2) {
    AD_UNROLL
    for (int i = 0; i < width; ++i) lanes[i] = combine(lanes[i], lanes[i + width]);
  }
  return lanes[0];
}

AD_INLINE float sum(Vec v) {
  return reduce(v, [](float a, float b) { return a + b; });
}
AD_INLINE float largest(Vec v) {
  return reduce(v, [](float a, float b) { return a < b ? b : a; });
}

// The largest of n values, passing over NaN.
AD_INLINE float largest(const float* x, i64 n) {
  Vec best = splat(-INFINITY);
  for (i64 i = 0; i < n; i += kLanes) best = max(best, load(x + i, n - i, -INFINITY));
  return largest(best);
}

// Adding this leaves the nearest integer in the low bits of the sum.
constexpr float kRoundingShift = 0x1.8p23f;

AD_INLINE Vec power_of_two(Vec shifted) { AD_EACH_PART((Reg)(((BitReg)shifted.part[i] + 127u) << 23)); }

// e^x within 2 ulp; exactly zero below -87, and e^88 above 88.
AD_INLINE Vec exp(Vec x) {
  const Vec clamped = min(max(x, splat(-87)), splat(88));
  const Vec shifted = fma(clamped, splat(1.44269504f), splat(kRoundingShift));
  const Vec n = shifted - splat(kRoundingShift);
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), clamped));
  Vec series = splat(1.f / 5040);
  AD_UNROLL
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = fma(series, r, splat(term));
  return where_less(x, splat(-87), Vec{}, series * power_of_two(shifted));
}

}  // namespace ad
