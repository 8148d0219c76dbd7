// Arguments that are either a matrix with a row for each token, or one vector for all tokens.
#pragma once

#include "pool.h"
#include "vec.h"

namespace ad {

struct Operand {
  const Tensor& tensor;

  explicit Operand(const Tensor& tensor) : tensor(tensor) {
    require(tensor.dtype == DType::f32 && tensor.ndim <= 2, "an operand must be a float32 matrix or vector");
  }

  bool is_shared() const { return tensor.ndim == 1; }
  i64 width() const { return tensor.shape[tensor.ndim - 1]; }
  const float* row(i64 index) const { return tensor.floats(is_shared() ? 0 : index); }
};

inline i64 rows_of(std::initializer_list<Operand> operands) {
  i64 rows = -1;
  for (const Operand& operand : operands) {
    if (operand.is_shared()) continue;
    require(rows < 0 || rows == operand.tensor.rows(), "the operands must have the same rows");
    rows = operand.tensor.rows();
  }
  require(rows >= 0, "one operand must be a matrix");
  return rows;
}

template <class Body>
void for_each_row(const Tensor& x, const Body& body) {
  parallel_for(x.rows(), x.rows() * x.cols() * 2, body);
}

// Applies a function of vectors to operands of one width.
template <class Function, class... Others>
void map_rows(Tensor& out, Function function, Operand first, Others... others) {
  const i64 n = first.width();
  require(((others.width() == n) && ...), "the operands must have one width");
  out.resize(DType::f32, rows_of({first, others...}), n);
  for_each_row(out, [&](i64 r) {
    for (i64 i = 0; i < n; i += kLanes)
      store(out.floats(r) + i, function(load(first.row(r) + i, n - i), load(others.row(r) + i, n - i)...), n - i);
  });
}

// An index that is held as a float, or -1 if it is not one of `count`. A NaN must fail its own row, and no other.
inline i64 index_in(float index, i64 count) { return index >= 0 && index < count ? static_cast<i64>(index) : -1; }

}  // namespace ad
