// The primitives of the quantised GEMMs for each instruction set: byte dot products, table lookups and widening.
#pragma once

#include "isa.h"

namespace ad {

// add_quads(sums, w, x) adds to each 32-bit lane the products of its four bytes: unsigned ones of w, signed ones of x.
// Where there is no such instruction, products are summed in pairs to 16 bits, and those in pairs to 32.
#if defined(AD_AVX512)
AD_INLINE IntReg widen_signed(const char* p) { return (IntReg)_mm512_cvtepi8_epi32(read<__m128i>(p)); }
AD_INLINE BitReg look_up_bytes(const uint8_t* table, BitReg indices) {
  return (BitReg)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), (__m512i)indices);
}
#if defined(AD_VNNI)
#define AD_HAS_QUAD_DOT
AD_INLINE IntReg add_quads(IntReg sums, BitReg w, IntReg x) {
  return (IntReg)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, (__m512i)x);
}
#else
AD_INLINE ShortReg dot_bytes(BitReg w, IntReg x) { return (ShortReg)_mm512_maddubs_epi16((__m512i)w, (__m512i)x); }
AD_INLINE IntReg dot_shorts(ShortReg a, ShortReg b) { return (IntReg)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#endif
#elif defined(AD_AVX2)
AD_INLINE IntReg widen_signed(const char* p) {
  return (IntReg)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)p));
}
AD_INLINE BitReg look_up_bytes(const uint8_t* table, BitReg indices) {
  return (BitReg)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), (__m256i)indices);
}
AD_INLINE ShortReg dot_bytes(BitReg w, IntReg x) { return (ShortReg)_mm256_maddubs_epi16((__m256i)w, (__m256i)x); }
AD_INLINE IntReg dot_shorts(ShortReg a, ShortReg b) { return (IntReg)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#else
#define AD_HAS_QUAD_DOT
AD_INLINE IntReg widen_signed(const char* p) {
  typedef int8_t Bytes __attribute__((vector_size(kRegLanes)));
  return __builtin_convertvector(read<Bytes>(p), IntReg);
}

#if defined(AD_NEON)
AD_INLINE BitReg look_up_bytes(const uint8_t* table, BitReg indices) {
  return (BitReg)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}
// Here w is signed too: see kLargestUnshiftedByte.
AD_INLINE IntReg add_quads(IntReg sums, BitReg w, IntReg x) {
  const int8x16_t a = (int8x16_t)w, b = (int8x16_t)x;
#if defined(AD_DOTPROD)
  return (IntReg)vdotq_s32((int32x4_t)sums, a, b);
#else
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
  return (IntReg)vpadalq_s16((int32x4_t)sums, pairs);
#endif
}
#else
AD_INLINE BitReg look_up_bytes(const uint8_t* table, BitReg indices) {
  typedef uint8_t ByteReg __attribute__((vector_size(kRegBytes)));
  ByteReg bytes = (ByteReg)indices;
  for (int i = 0; i < kRegBytes; ++i) bytes[i] = table[bytes[i]];
  return (BitReg)bytes;
}
AD_INLINE IntReg add_quads(IntReg sums, BitReg w, IntReg x) {
  for (int byte = 0; byte < 4; ++byte)
    sums += (IntReg)(w >> 8 * byte & 255) * ((IntReg)((BitReg)x << (24 - 8 * byte)) >> 24);
  return sums;
}
#endif
#endif

// NEON multiplies signed bytes only, so weights that may be larger than this have 128 subtracted.
#if defined(AD_NEON)
constexpr int kLargestUnshiftedByte = 127;
#else
constexpr int kLargestUnshiftedByte = 255;
#endif

// One of sixteen floats for the low four bits of each lane.
AD_INLINE Reg look_up_floats(const float* table, BitReg indices) {
#if defined(AD_AVX512)
  return _mm512_permutexvar_ps((__m512i)indices, read<__m512>(table));
#elif defined(AD_AVX2)
  const Reg low = _mm256_permutevar8x32_ps(read<__m256>(table), (__m256i)indices);
  const Reg high = _mm256_permutevar8x32_ps(read<__m256>(table + 8), (__m256i)indices);
  return _mm256_blendv_ps(low, high, (Reg)(indices << 28));
#else
  return Reg{table[indices[0] & 15], table[indices[1] & 15], table[indices[2] & 15], table[indices[3] & 15]};
#endif
}

AD_INLINE void store_as_bytes(int8_t* to, IntReg x) {
#if defined(AD_AVX2)
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  _mm_storel_epi64((__m128i*)to, _mm_packs_epi16(shorts, shorts));
#else
  typedef int8_t Bytes __attribute__((vector_size(kRegLanes)));
  write(to, __builtin_convertvector(x, Bytes));
#endif
}

inline constexpr auto larger = [](IntReg a, IntReg b) { return a < b ? b : a; };

// Combines all lanes into each lane.
template <class Combine>
AD_INLINE IntReg reduce_lanes(IntReg x, Combine combine) {
  AD_UNROLL
  for (int distance = kRegLanes / 2; distance > 0; distance /= 2) {
    IntReg others;
    AD_UNROLL
    for (int i = 0; i < kRegLanes; ++i) others[i] = x[i ^ distance];
    x = combine(x, others);
  }
  return x;
}

// Keeps the compiler from regrouping integer sums, which would have it spill their terms or run each chain alone.
template <class T>
AD_INLINE void keep_in_order([[maybe_unused]] T& value) {
#if defined(__AVX512F__) || defined(AD_AVX2)
  asm volatile("" : "+v"(value));
#endif
}

// A dot product of bytes that is summed over `Quads` steps. Weights are unsigned, and at most `Largest`.
template <int Largest, int Quads>
struct ByteDot {
  static constexpr int kShift = Largest > kLargestUnshiftedByte ? 128 : 0;  // It multiplies `weight - kShift`.
  IntReg sums;

#if defined(AD_HAS_QUAD_DOT)
  struct Weights {
    BitReg bytes;
  };

  static AD_INLINE Weights prepare(BitReg bytes) { return {kShift ? bytes ^ 0x80808080u : bytes}; }

  // `x` repeats four activations in every lane.
  AD_INLINE void add(int, Weights weights, IntReg x) {
    sums = add_quads(sums, weights.bytes, x);
    keep_in_order(sums);
  }
#else
  // Whole bytes would saturate 16-bit sums, so they are multiplied a nibble at a time.
  static constexpr int kPieces = Largest > 127 ? 2 : 1;
  static constexpr int kStepsPerSum = INT16_MAX / (2 * 127 * (kPieces == 2 ? 15 : Largest));
  ShortReg shorts[kPieces];

  struct Weights {
    BitReg pieces[kPieces];
  };

  static AD_INLINE Weights prepare(BitReg bytes) {
    if constexpr (kPieces == 2) return {bytes & 0x0f0f0f0fu, bytes >> 4 & 0x0f0f0f0fu};
    return {bytes};
  }

  AD_INLINE void add(int step, Weights weights, IntReg x) {
    AD_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      const ShortReg products = dot_bytes(weights.pieces[piece], x);
      shorts[piece] = step % kStepsPerSum ? shorts[piece] + products : products;
      keep_in_order(shorts[piece]);
      if ((step + 1) % kStepsPerSum == 0 || step + 1 == Quads)
        sums += dot_shorts(shorts[piece], piece ? ShortReg{} + 16 : ShortReg{} + 1);
    }
  }
#endif
};

}  // namespace ad
