// Stands in for the compiler's header: each AVX-512 intrinsic that the kernels use, as two AVX2 halves.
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
#define _mm512_cvtepi8_epi16(x) AD_HALVES(__m512i, _mm256_cvtepi8_epi16(halves::half<__m128i>(x, h)))
#define _mm512_madd_epi16(a, b) \
  AD_HALVES(__m512i, _mm256_madd_epi16(halves::half<__m256i>(a, h), halves::half<__m256i>(b, h)))
