// Stands in for the compiler's header: each AVX-512 intrinsic that the kernels use, mostly as two AVX2 halves.
#pragma once
#include_next <immintrin.h>

namespace halves {

template <class Whole, class Part>
union Pair {
  Whole whole;
  Part part[2];
};

template <class Whole, class Part>
Whole joined(Part low, Part high) {
  return Pair<Whole, Part>{.part = {low, high}}.whole;
}

template <class Part, class Whole>
Part half(Whole whole, int index) {
  return Pair<Whole, Part>{whole}.part[index];
}

inline __m512i add_quads(__v16si sums, __v64qu w, __v64qi x) {
  for (int i = 0; i < 64; ++i) sums[i / 4] += w[i] * x[i];
  return (__m512i)sums;
}

}  // namespace halves

#define AD_HALVES(Whole, expression)                   \
  [&] {                                                \
    const auto at = [&](int h) { return expression; }; \
    return halves::joined<Whole>(at(0), at(1));        \
  }()
#undef _mm512_cvtps_ph
#define _mm512_fmadd_ps(a, b, c) \
  AD_HALVES(__m512, _mm256_fmadd_ps(halves::half<__m256>(a, h), halves::half<__m256>(b, h), halves::half<__m256>(c, h)))
#define _mm512_cvtph_ps(x) [](__m256i v) { return AD_HALVES(__m512, _mm256_cvtph_ps(halves::half<__m128i>(v, h))); }(x)
#define _mm512_cvtps_ph(x, mode) AD_HALVES(__m256i, _mm256_cvtps_ph(halves::half<__m256>(x, h), mode))
#define _mm512_cvtepi8_epi32(x) \
  [](__m128i v) { return AD_HALVES(__m512i, _mm256_cvtepi8_epi32(h ? _mm_unpackhi_epi64(v, v) : v)); }(x)
#define _mm512_broadcast_i32x4(x) AD_HALVES(__m512i, _mm256_broadcastsi128_si256(x))
#define AD_BOTH_HALVES(op, a, b) AD_HALVES(__m512i, op(halves::half<__m256i>(a, h), halves::half<__m256i>(b, h)))
#define _mm512_madd_epi16(a, b) AD_BOTH_HALVES(_mm256_madd_epi16, a, b)
#define _mm512_maddubs_epi16(a, b) AD_BOTH_HALVES(_mm256_maddubs_epi16, a, b)
#define _mm512_shuffle_epi8(a, b) AD_BOTH_HALVES(_mm256_shuffle_epi8, a, b)
#define _mm512_permutexvar_ps(indices, table) __builtin_shuffle(table, (__v16si)indices)
#define _mm512_dpbusd_epi32(sums, w, x) halves::add_quads((__v16si)sums, (__v64qu)w, (__v64qi)x)
