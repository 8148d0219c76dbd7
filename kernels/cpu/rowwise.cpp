// Kernels in which each output row depends on one input row: norms, RoPE and selections.
#include "operand.h"

namespace ad {
namespace {

void normalise(const float* x, const float* weight, const float* bias, float* out, i64 n, float eps, bool centre) {
  float mean = 0;
  if (centre) {
    Vec total{};
    for (i64 i = 0; i < n; i += kLanes) total = total + load(x + i, n - i);
    mean = sum(total) / n;
  }
  Vec squares{};
  for (i64 i = 0; i < n; i += kLanes) {
    const Vec deviation = load(x + i, n - i, mean) - splat(mean);
    squares = fma(deviation, deviation, squares);
  }
  const Vec scale = splat(1 / std::sqrt(sum(squares) / n + eps));
  for (i64 i = 0; i < n; i += kLanes) {
    const Vec y = (load(x + i, n - i) - splat(mean)) * scale * load(weight + i, n - i);
    store(out + i, bias ? y + load(bias + i, n - i) : y, n - i);
  }
}

// A weight shorter than the row normalises each group of that length, such as an attention head.
void norm(Args args, bool centre, bool add_residual) {
  const Tensor& x = args.matrix("x");
  const Tensor* residual = add_residual ? &args.matrix("residual") : nullptr;
  const Tensor& weight = args.vector("weight");
  const i64 group = weight.rows();
  const float* bias = args.optional_vector("bias", group);
  const float eps = args.real();
  require(group > 0 && x.cols() % group == 0, "the length of weight must divide the width of x");
  require(!residual || (residual->rows() == x.rows() && residual->cols() == x.cols()),
          "residual must be shaped like x");
  Tensor& out = args.output();
  Tensor* total = residual ? &args.output() : nullptr;
  out.resize(DType::f32, x.rows(), x.cols());
  if (total) total->resize(DType::f32, x.rows(), x.cols());
  for_each_row(x, [&](i64 r) {
    for (i64 i = 0, n = x.cols(); total && i < n; i += kLanes)
      store(total->floats(r) + i, load(x.floats(r) + i, n - i) + load(residual->floats(r) + i, n - i), n - i);
    const float* row = (total ? *total : x).floats(r);
    for (i64 i = 0; i < x.cols(); i += group)
      normalise(row + i, weight.floats(), bias, out.floats(r) + i, group, eps, centre);
  });
}

}  // namespace

AD_KERNEL(rms_norm) { norm(args, false, false); }
AD_KERNEL(layer_norm) { norm(args, true, false); }
AD_KERNEL(add_rms_norm) { norm(args, false, true); }
AD_KERNEL(add_layer_norm) { norm(args, true, true); }

AD_KERNEL(rope_angles) {
  const Tensor &positions = args.indices("positions"), &frequencies = args.vector("frequencies");
  const float scale = args.real();
  Tensor &cos = args.output(), &sin = args.output();
  const i64 half = frequencies.rows();
  cos.resize(DType::f32, positions.rows(), 2 * half);
  sin.resize(DType::f32, positions.rows(), 2 * half);
  parallel_for(positions.rows(), positions.rows() * half * 100, [&](i64 r) {
    for (i64 i = 0; i < half; ++i) {
      const double angle =
          static_cast<float>(*positions.ints(r)) * *frequencies.floats(i);  // Rounded as in float32 models.
      cos.floats(r)[i] = cos.floats(r)[half + i] = static_cast<float>(std::cos(angle)) * scale;
      sin.floats(r)[i] = sin.floats(r)[half + i] = static_cast<float>(std::sin(angle)) * scale;
    }
  });
}

AD_KERNEL(rope) {
  const Tensor &x = args.matrix("x"), &cos = args.matrix("cos"), &sin = args.matrix("sin");
  const i64 head = cos.cols(), half = head / 2;
  require(cos.rows() == x.rows() && sin.rows() == x.rows() && sin.cols() == head,
          "cos and sin need one row per row of x");
  require(half > 0 && head % 2 == 0 && x.cols() % head == 0, "the width of cos must be even and divide the width of x");
  Tensor& out = args.output();
  out.resize(DType::f32, x.rows(), x.cols());
  for_each_row(x, [&](i64 r) {
    const float *c = cos.floats(r), *s = sin.floats(r);
    for (i64 start = 0; start < x.cols(); start += head) {
      const float* from = x.floats(r) + start;
      float* to = out.floats(r) + start;
      for (i64 i = 0, j = half; i < half; i += kLanes, j += kLanes) {
        const i64 n = half - i;
        const Vec a = load(from + i, n), b = load(from + j, n);
        store(to + i, a * load(c + i, n) - b * load(s + i, n), n);
        store(to + j, b * load(c + j, n) + a * load(s + j, n), n);
      }
    }
  });
}

AD_KERNEL(gather_rows) {
  const Tensor &x = args.tensor(), &rows = args.indices("rows");
  require(x.ndim <= 2 && (x.dtype == DType::f32 || x.dtype == DType::i64),
          "x must be a float32 or int64 vector or matrix");
  Tensor& out = args.output();
  out.resize(x.dtype, rows.rows(), x.cols());
  out.ndim = x.ndim;
  for (i64 i = 0; i < rows.rows(); ++i) {
    const i64 row = *rows.ints(i);
    require(row >= 0 && row < x.rows(), "a row index is out of range");
    if (x.dtype == DType::f32)
      std::copy_n(x.floats(row), x.cols(), out.floats(i));
    else
      std::copy_n(x.ints(row), x.cols(), out.ints(i));
  }
}

AD_KERNEL(replace_rows) {
  const Tensor &x = args.matrix("x"), &rows = args.indices("rows"), &values = args.matrix("values");
  require(values.rows() == rows.rows() && (!rows.rows() || values.cols() == x.cols()),
          "values needs a row like those of x for each index");
  const Tensor& out = args.output().resize(DType::f32, x.rows(), x.cols());
  for_each_row(x, [&](i64 r) { std::copy_n(x.floats(r), x.cols(), out.floats(r)); });
  for (i64 i = 0; i < rows.rows(); ++i) {
    require(*rows.ints(i) >= 0 && *rows.ints(i) < x.rows(), "a row index is out of range");
    std::copy_n(values.floats(i), x.cols(), out.floats(*rows.ints(i)));
  }
}

}  // namespace ad
