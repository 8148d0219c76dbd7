// The random numbers of sampling; `kernels/ops/noise.py` is the reference.
#pragma once

#include <utility>

#include "vec.h"

namespace ad {

// Threefry-2x32 with 20 rounds, on words or on vectors of them.
template <class Word>
AD_INLINE std::pair<Word, Word> threefry(std::pair<uint32_t, uint32_t> key, Word a, Word b) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t keys[3] = {key.first, key.second, key.first ^ key.second ^ 0x1BD11BDAu};
  a += keys[0];
  b += keys[1];
  AD_UNROLL
  for (uint32_t group = 1; group <= 5; ++group) {
    AD_UNROLL
    for (const int bits : kRotations[(group - 1) % 2]) {
      a += b;
      b = (b << bits | b >> (32 - bits)) ^ a;
    }
    a += keys[group % 3];
    b += keys[(group + 1) % 3] + group;
  }
  return {a, b};
}

// The numbers of one position of one sample.
class Noise {
 public:
  Noise(i64 seed, i64 sample, i64 position)
      : key_(threefry<uint32_t>({static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32)}, sample, 0)),
        position_(position) {}

  AD_INLINE Vec gumbel(const uint32_t* tokens) const {
    AD_EACH_PART(gumbel_part(read<BitReg>(tokens + i * kRegLanes)));
  }

  std::pair<double, double> coins() const {
    const auto [first, second] = threefry<uint32_t>(key_, position_, 0xFFFFFFFFu);
    return {(first + 0.5) * 0x1p-32, (second + 0.5) * 0x1p-32};
  }

 private:
  AD_INLINE Reg gumbel_part(BitReg tokens) const {
    const BitReg bits = threefry(key_, BitReg{} + position_, tokens).first;
    Reg uniform = (__builtin_convertvector((IntReg)(bits >> 1), Reg) + 0.5f) * 0x1p-31f;
    uniform = uniform < 1 ? uniform : Reg{} + (1 - 0x1p-24f);
    // The largest noise comes from the smallest numbers, whose digits would be lost in 1 - uniform.
    const Reg exponential = -log(1 - uniform, -uniform);
    return -log(exponential, exponential - 1);
  }

  // The logarithm of a positive, normal x. Near 1 it uses `less_one`, which is x - 1.
  static AD_INLINE Reg log(Reg x, Reg less_one) {
    const IntReg exponent = ((IntReg)x - 0x3f3504f3) >> 23;  // Leaves a mantissa within a factor of root 2 of 1.
    const Reg f = exponent == 0 ? less_one : (Reg)((IntReg)x - (exponent << 23)) - 1;
    const Reg s = f / (2 + f), square = s * s;
    Reg series = Reg{} + 2.f / 9;
    AD_UNROLL
    for (float term : {2.f / 7, 2.f / 5, 2.f / 3, 2.f}) series = fused(series, square, Reg{} + term);
    return fused(__builtin_convertvector(exponent, Reg), Reg{} + 0.693147181f, series * s);
  }

  std::pair<uint32_t, uint32_t> key_;
  uint32_t position_;
};

}  // namespace ad
