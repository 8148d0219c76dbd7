// All that differs between instruction sets: a register's width, the tile sizes and a few primitives.
#pragma once

#include <cmath>
#include <cstring>

#include "../common/tensor.h"

#if defined(AD_AVX512) || defined(AD_AVX2)
#include <immintrin.h>
#elif defined(AD_NEON)
#include <arm_neon.h>
#endif

namespace ad {

// kTileRows rows of one 16-wide panel fit in registers, as do kPairRows rows of two panels.
#if defined(AD_AVX512)
constexpr int kRegBytes = 64, kTileRows = 12, kPairRows = 12, kVectorRegisters = 32;
#elif defined(AD_AVX2)
constexpr int kRegBytes = 32, kTileRows = 6, kPairRows = 2, kVectorRegisters = 16;
#elif defined(AD_NEON)
constexpr int kRegBytes = 16, kTileRows = 5, kPairRows = 2, kVectorRegisters = 32;
#else
constexpr int kRegBytes = 16, kTileRows = 2, kPairRows = 1, kVectorRegisters = 16;
#endif

// Whether matmuls fetch weights far ahead into the second-level cache, as suits Zen 4, or just ahead into the first,
// as suits Zen 3.
constexpr bool kFetchesFar = kRegBytes == 64;

constexpr int kRegLanes = kRegBytes / 4;
typedef float Reg __attribute__((vector_size(kRegBytes)));
typedef int32_t IntReg __attribute__((vector_size(kRegBytes)));
typedef uint32_t BitReg __attribute__((vector_size(kRegBytes)));
typedef uint16_t NarrowReg __attribute__((vector_size(kRegBytes / 2)));
typedef int16_t ShortReg __attribute__((vector_size(kRegBytes)));

template <class T>
AD_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
AD_INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// fused(a, b, c) is a * b + c.
#if defined(AD_AVX512)
AD_INLINE Reg fused(Reg a, Reg b, Reg c) { return _mm512_fmadd_ps(a, b, c); }
AD_INLINE Reg from_half(NarrowReg h) { return _mm512_cvtph_ps((__m256i)h); }
AD_INLINE NarrowReg to_half(Reg x) { return (NarrowReg)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(AD_AVX2)
AD_INLINE Reg fused(Reg a, Reg b, Reg c) { return _mm256_fmadd_ps(a, b, c); }
AD_INLINE Reg from_half(NarrowReg h) {
  asm("" : "+x"(h));  // Keeps the load apart: converting from memory is slower on Zen.
  return _mm256_cvtph_ps((__m128i)h);
}
AD_INLINE NarrowReg to_half(Reg x) { return (NarrowReg)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(AD_NEON)
AD_INLINE Reg fused(Reg a, Reg b, Reg c) { return (Reg)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
AD_INLINE Reg from_half(NarrowReg h) { return (Reg)vcvt_f32_f16((float16x4_t)h); }
AD_INLINE NarrowReg to_half(Reg x) { return (NarrowReg)vcvt_f16_f32((float32x4_t)x); }
#else
AD_INLINE Reg fused(Reg a, Reg b, Reg c) { return a * b + c; }

AD_INLINE Reg from_half(NarrowReg h) {
  const BitReg bits = __builtin_convertvector(h, BitReg);
  const BitReg shifted = (bits & 0x7fffu) << 13;
  const BitReg finite = (BitReg)((Reg)shifted * 0x1p112f);  // Rebiases the exponent, subnormals included.
  return (Reg)((shifted >= 0x0f800000u ? shifted | 0x7f800000u : finite) | (bits & 0x8000u) << 16);
}

AD_INLINE NarrowReg to_half(Reg x) {
  const BitReg bits = (BitReg)x, size = bits & 0x7fffffffu;
  const BitReg normal = (size - 0x38000000u + 0xfffu + (size >> 13 & 1u)) >> 13;
  const BitReg subnormal = (BitReg)((Reg)size + 0.5f) - 0x3f000000u;  // One half has float16's smallest step.
  BitReg half = size < 0x38800000u ? subnormal : normal;
  half = size >= 0x47800000u ? BitReg{} + 0x7c00u : half;
  half = size > 0x7f800000u ? BitReg{} + 0x7e00u : half;
  return __builtin_convertvector(half | (bits >> 16 & 0x8000u), NarrowReg);
}
#endif

}  // namespace ad
