// One token's update of one tile of a recurrent state. Prefill, decode, verify and commit all run just this.
#pragma once

#include "vec.h"

namespace ad {

constexpr int kStateVectors = 2, kStateTile = kStateVectors * kLanes;

enum class Decay { by_head, by_key, by_value };

// A token's operands for one head. `v`, `out`, `rates` and a decay by value start at the tile's first column.
struct TileStep {
  const float *q, *k, *v, *decay, *beta, *rates;
  float* out;
  i64 key_dim, value_dim, columns;  // `columns` is how many of the head's remain, from the tile's first.
  const float* upcoming;            // A tile to fetch from memory meanwhile.
};

// Even and odd key dimensions are summed apart, which halves the chain of dependent additions.
template <class Body>
AD_INLINE void for_each_key(i64 key_dim, const Body& body) {
  i64 i = 0;
  for (; i + 1 < key_dim; i += 2) {
    body(i, std::integral_constant<int, 0>{});
    body(i + 1, std::integral_constant<int, 1>{});
  }
  if (i < key_dim) body(i, std::integral_constant<int, 0>{});
}

// `from` and `to` may be one tile. Without `kReads`, q and out are not used.
template <Decay kDecay, bool kReads>
void advance_tile(const float* from, float* to, const TileStep step) {
  Vec update[kStateVectors], time_steps[kStateVectors] = {};
  const Vec head_decay = splat(kDecay == Decay::by_head ? *step.decay : 1);
  for (int c = 0; c < kStateVectors; ++c) {
    update[c] = load(step.v + c * kLanes, step.columns - c * kLanes);
    if (kDecay == Decay::by_value) time_steps[c] = load(step.decay + c * kLanes, step.columns - c * kLanes);
  }
  if (step.beta) {
    Vec recalled[2][kStateVectors] = {};
    for_each_key(step.key_dim, [&](i64 i, auto parity) __attribute__((always_inline)) {
      const Vec k = splat(kDecay == Decay::by_key ? step.k[i] * step.decay[i] : step.k[i]);
      AD_UNROLL
      for (int c = 0; c < kStateVectors; ++c)
        recalled[parity][c] = fma(load(from + i * kStateTile + c * kLanes), k, recalled[parity][c]);
    });
    for (int c = 0; c < kStateVectors; ++c)
      update[c] = splat(*step.beta) * (update[c] - head_decay * (recalled[0][c] + recalled[1][c]));
  }

  Vec result[2][kStateVectors] = {};
  for_each_key(step.key_dim, [&](i64 i, auto parity) __attribute__((always_inline)) {
    const Vec k = splat(step.k[i]), q = splat(kReads ? step.q[i] : 0);
    Vec decay = kDecay == Decay::by_key ? splat(step.decay[i]) : head_decay;
    AD_UNROLL
    for (int c = 0; c < kStateVectors; ++c) {
      const i64 at = i * kStateTile + c * kLanes;
      if (kDecay == Decay::by_value)
        decay = exp(time_steps[c] * load(step.rates + i * step.value_dim + c * kLanes, step.columns - c * kLanes));
      const Vec state = fma(k, update[c], load(from + at) * decay);
      store(to + at, state);
      if (kReads) result[parity][c] = fma(state, q, result[parity][c]);
      __builtin_prefetch(step.upcoming + at, 0, 2);
    }
  });
  for (int c = 0; kReads && c < kStateVectors; ++c)
    store(step.out + c * kLanes, result[0][c] + result[1][c], step.columns - c * kLanes);
}

}  // namespace ad
