// x @ weight.T. Each output is summed in one fixed order, whatever the rows beside it and the thread that has it.
#pragma once

#include <span>

#include "activation.h"
#include "panels.h"

namespace ad {

struct GemmRow {
  const float* x;
  float* out;
};

// Turns the sums of a pair of panels into outputs. A gated pair is a gate panel and its up panel.
struct Epilogue {
  i64 width;
  const float* bias;
  Activation activation;
  bool gated;

  void finish(const Vec* sums, float* out, i64 pair) const {
    if (gated) {
      const i64 col = pair * kLanes;
      const Vec gate = biased(sums[0], col, width - col), up = biased(sums[1], width + col, width - col);
      return store(out + col, activate(gate, activation) * up, width - col);
    }
    for (i64 p = 0, col = 2 * pair * kLanes; p < 2 && col < width; ++p, col += kLanes)
      store(out + col, activate(biased(sums[p], col, width - col), activation), width - col);
  }

  AD_INLINE Vec biased(Vec sums, i64 at, i64 remaining) const {
    return bias ? sums + load(bias + at, remaining) : sums;
  }
};

// The most rows that each GEMM takes at once, which keeps its activations and sums in cache.
constexpr i64 kMaxFloatRows = 256, kMaxQuantizedRows = 96;

void multiply_floats(std::span<const GemmRow> rows, i64 inputs, const Panels& weight, const Epilogue& epilogue);
void multiply_quantized(std::span<const GemmRow> rows, i64 inputs, const Panels& weight, const Epilogue& epilogue);

}  // namespace ad
