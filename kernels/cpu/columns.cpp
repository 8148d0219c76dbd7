// Kernels that move, choose or reduce the columns of each row. Indices that a model computes are held as floats.
#include <numeric>
#include <string_view>

#include "operand.h"

namespace ad {

AD_KERNEL(concat) {
  const Operand a(args.tensor()), b(args.tensor());
  const Tensor& out = args.output().resize(DType::f32, rows_of({a, b}), a.width() + b.width());
  for_each_row(out, [&](i64 r) { std::copy_n(b.row(r), b.width(), std::copy_n(a.row(r), a.width(), out.floats(r))); });
}

// aten::narrow on the columns of a matrix: a view, not a copy.
AD_KERNEL(narrow) {
  const Tensor& x = args.matrix("x");
  const i64 dim = args.integer(), start = args.integer(), length = args.integer();
  require(dim == 1 && start >= 0 && length >= 0 && start + length <= x.cols(), "the columns are out of range");
  args.output() = {x.floats() + start, DType::f32, 2, {x.rows(), length}, x.row_stride, nullptr};
}

AD_KERNEL(take_columns) {
  const Tensor &x = args.matrix("x"), &starts = args.indices("starts");
  const i64 length = args.integer(), count = starts.rows(), *start = starts.ints();
  require(length > 0 && length <= x.cols(), "length is out of range");
  require(std::all_of(start, start + count, [&](i64 at) { return at >= 0 && at <= x.cols() - length; }),
          "a start is out of range");
  const Tensor& out = args.output().resize(DType::f32, x.rows(), count * length);
  for_each_row(out, [&](i64 r) {
    const float* from = x.floats(r);
    float* to = out.floats(r);
    if (length == 1)
      for (i64 i = 0; i < count; ++i) to[i] = from[start[i]];
    else
      for (i64 i = 0; i < count; ++i) std::copy_n(from + start[i], length, to + i * length);
  });
}

AD_KERNEL(pick_columns) {
  const Operand x(args.tensor()), runs(args.tensor());
  const i64 length = args.integer();
  require(length > 0 && x.width() % length == 0, "length must divide the width of x");
  const Tensor& out = args.output().resize(DType::f32, rows_of({x, runs}), runs.width() * length);
  for_each_row(out, [&](i64 r) {
    for (i64 i = 0; i < runs.width(); ++i) {
      const i64 run = index_in(runs.row(r)[i], x.width() / length);
      if (run < 0)
        std::fill_n(out.floats(r) + i * length, length, NAN);
      else
        std::copy_n(x.row(r) + run * length, length, out.floats(r) + i * length);
    }
  });
}

AD_KERNEL(put_columns) {
  const Operand x(args.tensor()), columns(args.tensor()), values(args.tensor());
  const bool accumulate = args.integer();
  require(columns.width() == values.width(), "columns and values must have one width");
  const Tensor& out = args.output().resize(DType::f32, rows_of({x, columns, values}), x.width());
  for_each_row(out, [&](i64 r) {
    float* to = out.floats(r);
    std::copy_n(x.row(r), x.width(), to);
    for (i64 i = 0; i < columns.width(); ++i) {
      const i64 column = index_in(columns.row(r)[i], x.width());
      if (column < 0) return std::fill(to, to + x.width(), NAN);
      to[column] = accumulate ? to[column] + values.row(r)[i] : values.row(r)[i];
    }
  });
}

AD_KERNEL(top_columns) {
  const Tensor& x = args.matrix("x");
  const i64 group = args.integer(), count = args.integer();
  require(count > 0 && count <= group && x.cols() % group == 0, "group must divide the width of x, and hold count");
  const Tensor& out = args.output().resize(DType::f32, x.rows(), x.cols() / group * count);
  for_each_row(x, [&](i64 r) {
    static thread_local Scratch scratch;
    i64* order = scratch.reserve<i64>(group);
    for (i64 g = 0; g < x.cols() / group; ++g) {
      const float* values = x.floats(r) + g * group;
      const auto rank = [&](i64 i) { return std::pair(std::isnan(values[i]) ? -INFINITY : -values[i], i); };
      std::iota(order, order + group, 0);
      std::partial_sort(order, order + count, order + group, [&](i64 a, i64 b) { return rank(a) < rank(b); });
      std::copy_n(order, count, out.floats(r) + g * count);
    }
  });
}

AD_KERNEL(reduce_columns) {
  const Tensor& x = args.matrix("x");
  const i64 count = args.integer(), inner = args.integer();
  const std::string_view kind = args.text();
  require(kind == "sum" || kind == "amax", "kind must be sum or amax");
  require(count > 0 && inner > 0 && x.cols() % count == 0 && x.cols() / count % inner == 0,
          "count * inner must divide the width of x");
  const Tensor& out = args.output().resize(DType::f32, x.rows(), x.cols() / count);
  const auto run = [&](auto combine, float neutral) {
    for_each_row(x, [&](i64 r) {
      for (i64 start = 0; start < out.cols(); start += inner) {
        const float* from = x.floats(r) + start * count;
        for (i64 i = 0; i < inner; i += kLanes) {
          Vec total = splat(neutral);
          if (inner > 1) {
            for (i64 j = 0; j < count; ++j) total = combine(total, load(from + j * inner + i, inner - i));
          } else {
            for (i64 j = 0; j < count; j += kLanes) total = combine(total, load(from + j, count - j, neutral));
            total = splat(reduce(total, [&](float a, float b) { return combine(splat(a), splat(b)).part[0][0]; }));
          }
          store(out.floats(r) + start + i, total, inner - i);
        }
      }
    });
  };
  if (kind == "sum")
    run([](Vec a, Vec b) { return a + b; }, 0);
  else
    run([](Vec a, Vec b) { AD_EACH_PART((a.part[i] < b.part[i]) | (b.part[i] != b.part[i]) ? b.part[i] : a.part[i]); },
        -INFINITY);
}

AD_KERNEL(as_floats) {
  const Tensor& ids = args.indices("ids");
  std::copy_n(ids.ints(), ids.rows(), args.output().resize(DType::f32, ids.rows(), 1).floats());
}

AD_KERNEL(as_ids) {
  const Tensor& x = args.matrix("x");
  require(x.cols() == 1, "x must have one column");
  const Tensor& out = args.output().resize(DType::i64, x.rows());
  for (i64 r = 0; r < x.rows(); ++r)
    *out.ints(r) = std::abs(*x.floats(r)) < 0x1p62f ? static_cast<i64>(*x.floats(r)) : 0;
}

}  // namespace ad
