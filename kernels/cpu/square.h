// Transposes a square of 16 by 16 values.
#pragma once

#include "vec.h"

namespace ad {

constexpr i64 kSquare = kLanes * kLanes;

// A perfect shuffle, which compilers vectorise.
template <class Bits>
AD_INLINE void shuffle_square(const Bits* __restrict from, Bits* __restrict to) {
  for (i64 i = 0; i < kSquare / 2; ++i) {
    to[2 * i] = from[i];
    to[2 * i + 1] = from[kSquare / 2 + i];
  }
}

template <class Bits>
AD_INLINE void transpose_square(Bits* square) {
  alignas(64) Bits shuffled[kSquare];
  for (int pair = 0; pair < 2; ++pair) {
    shuffle_square(square, shuffled);
    shuffle_square(shuffled, square);
  }
}

}  // namespace ad
