#pragma once

#include <string_view>

#include "vec.h"

namespace ad {

enum class Activation { none, relu, silu, gelu, gelu_tanh };

inline Activation activation_named(std::string_view name) {
  if (name == "none") return Activation::none;
  if (name == "relu") return Activation::relu;
  if (name == "silu") return Activation::silu;
  if (name == "gelu") return Activation::gelu;
  require(name == "gelu_tanh", "the activation must be none, relu, silu, gelu or gelu_tanh");
  return Activation::gelu_tanh;
}

// The standard normal distribution function, by Abramowitz and Stegun's formula 7.1.26 (error 1.5e-7).
AD_INLINE Vec normal_cdf(Vec x) {
  const Vec z = abs(x) * splat(0.70710678f);
  const Vec t = splat(1) / fma(z, splat(0.3275911f), splat(1));
  Vec series = splat(1.061405429f);
  AD_UNROLL
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = fma(series, t, splat(term));
  const Vec tail = splat(0.5f) * series * t * exp(Vec{} - z * z);
  return where_less(x, Vec{}, tail, splat(1) - tail);
}

// Exactly zero far below zero.
AD_INLINE Vec sigmoid(Vec x) {
  const Vec small = exp(Vec{} - abs(x));
  return where_less(x, Vec{}, small, splat(1)) / (splat(1) + small);
}

// Near zero the exponential form would cancel, so Taylor's series takes over.
AD_INLINE Vec tanh(Vec x) {
  const Vec small = exp(splat(-2) * abs(x)), far = (splat(1) - small) / (splat(1) + small), square = x * x;
  Vec series = splat(-1382.f / 155925);
  AD_UNROLL
  for (float term : {62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3}) series = fma(series, square, splat(term));
  return where_less(abs(x), splat(0.3f), fma(series * square, x, x), where_less(x, Vec{}, Vec{} - far, far));
}

AD_INLINE Vec activate(Vec x, Activation kind) {
  switch (kind) {
    case Activation::relu:
      return max(x, Vec{});
    case Activation::silu:
      return x / (splat(1) + exp(Vec{} - x));
    case Activation::gelu:
      return x * normal_cdf(x);
    case Activation::gelu_tanh:  // (1 + tanh(u)) / 2 is the logistic function of 2u.
      return x / (splat(1) + exp(splat(-1.59576912f) * fma(splat(0.044715f) * x * x, x, x)));
    default:
      return x;
  }
}

}  // namespace ad
