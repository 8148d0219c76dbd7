// The tables that describe a batch's sampling; `kernels/ops/sampling.py` explains their columns.
#pragma once

#include <cmath>
#include <cstring>

#include "logits.h"
#include "noise.h"

namespace ad {

enum Rule : i64 { kExact, kRatioTest, kThresholds };

struct Settings {
  i64 seed, sample, rule, top_k, length, prompt_length, min_length, first_bias, first_id, biased, stops, history;
};

struct Factors {
  float temperature, top_p, min_p, repetition_penalty, frequency_penalty, presence_penalty, threshold_single,
      threshold_acc;
};

struct Row {
  i64 request, offset, depth, mask = -1, parent = -1, token = -1, reach = 0;
};

// A table whose rows are read and written as structs.
template <class Record, class Cell = i64>
class Records {
 public:
  Records(Args& args, const char* name)
      : table_(args.matrix(name, std::is_same_v<Cell, float> ? DType::f32 : DType::i64)) {
    require_shape(table_, name, {-1, sizeof(Record) / sizeof(Cell)});
  }

  i64 size() const { return table_.rows(); }
  Record& operator[](i64 index) const {
    require(index >= 0 && index < size(), "a row names a request that there is not");
    return *reinterpret_cast<Record*>(table_.row<Cell>(index));
  }

 private:
  const Tensor& table_;
};

// The arguments `settings` and `factors`, checked to cover the rows, so that no task on another thread can throw.
struct Requests {
  Records<Settings> settings;
  Records<Factors, float> factors;

  Requests(Args& args, const Records<Row>& rows) : settings(args, "settings"), factors(args, "factors") {
    for (i64 r = 0; r < rows.size(); ++r) {
      const Settings request = settings[rows[r].request];
      const float temperature = factors[rows[r].request].temperature;
      require(temperature > 0 || (temperature == 0 && request.rule == kExact),
              "a temperature is negative, or zero under a rule that samples");
    }
  }

  Noise noise(const Row& row) const {
    const Settings request = settings[row.request];
    return Noise(request.seed, request.sample, request.length + row.offset);
  }
};

inline const i64* optional_ids(Args& args, const char* name, i64 length) {
  const Tensor* ids = args.optional(name, DType::i64, 1);
  if (ids) require_shape(*ids, name, {length});
  return ids ? ids->ints() : nullptr;
}

// Writes the softmax's numerators for the logits from `floor` up, and returns their total.
inline double weigh(const float* logits, i64 n, float peak, float floor, float temperature, float* weights) {
  Vec total{};
  for (i64 i = 0; i < n; i += kLanes) {
    const Vec x = load(logits + i, n - i, -INFINITY);
    const Vec weight = where_less(x, splat(floor), Vec{}, exp((x - splat(peak)) / splat(temperature)));
    store(weights + i, weight, n - i);
    total = total + weight;
  }
  return sum(total);
}

}  // namespace ad
