#pragma once

#include "vec.h"

namespace ad {

// The index of the first largest value, or -1 for a row that holds NaN or has no finite maximum.
i64 best_index(const float* logits, i64 n);

// log(sum(exp(logits - peak))), where peak is the largest.
float log_total(const float* logits, i64 n, float peak);

}  // namespace ad
