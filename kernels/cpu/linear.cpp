// The linear layers: dense, and with the experts that each row has chosen.
#include <vector>

#include "gemm.h"
#include "operand.h"

namespace ad {

static void multiply_all(std::span<const GemmRow> rows, i64 inputs, const Panels& weight, const Epilogue& epilogue) {
  const bool is_quantized = weight.format.is_quantized();
  const i64 total = rows.size(), passes = ceil_div(total, is_quantized ? kMaxQuantizedRows : kMaxFloatRows);
  for (i64 pass = 0; pass < passes; ++pass) {
    const i64 first = total * pass / passes, count = total * (pass + 1) / passes - first;
    (is_quantized ? multiply_quantized : multiply_floats)(rows.subspan(first, count), inputs, weight, epilogue);
  }
}

AD_KERNEL(packed_linear) {
  const Tensor& x = args.matrix("x");
  const Tensor& packed = args.tensor();
  const char* format = args.text();
  const i64 width = args.integer();
  const bool gated = args.integer();
  const float* bias = args.optional_vector("bias", gated ? 2 * width : width);
  const Activation activation = activation_named(args.text());
  const Panels weight(packed, format, gated ? 2 * round_up(width, kLanes) : width, x.cols());
  Tensor& out = args.output();
  out.resize(DType::f32, x.rows(), width);

  std::vector<GemmRow> rows(x.rows());
  for (i64 r = 0; r < x.rows(); ++r) rows[r] = {x.floats(r), out.floats(r)};
  multiply_all(rows, x.cols(), weight, {width, bias, activation, gated});
}

// Each expert is read once, for all the slots that chose it.
AD_KERNEL(packed_expert_linear) {
  const Tensor& x = args.matrix("x");
  const Operand chosen(args.tensor());
  const Tensor& packed = args.tensor();
  const char* format = args.text();
  const i64 experts = args.integer(), width = args.integer(), inputs = args.integer(), slots = chosen.width();
  require(experts > 0 && width > 0, "experts and width must be positive");
  const float* bias = args.optional_vector("bias", experts * width);
  const Panels all(packed, format, experts * round_up(width, 2 * kLanes), inputs);
  require(x.cols() == inputs || x.cols() == slots * inputs, "x must hold one input, or one for each slot");
  const Tensor& out = args.output().resize(DType::f32, rows_of({Operand(x), chosen}), slots * width);

  std::vector<std::vector<GemmRow>> rows(experts);
  for (i64 r = 0; r < x.rows(); ++r) {
    for (i64 slot = 0; slot < slots; ++slot) {
      const GemmRow row{x.floats(r) + (x.cols() == inputs ? 0 : slot * inputs), out.floats(r) + slot * width};
      const i64 expert = index_in(chosen.row(r)[slot], experts);
      if (expert < 0)
        std::fill_n(row.out, width, NAN);
      else if (std::any_of(row.x, row.x + inputs, [](float value) { return value != 0; }))
        rows[expert].push_back(row);
      else if (bias)
        std::copy_n(bias + expert * width, width, row.out);
      else
        std::fill_n(row.out, width, 0.f);
    }
  }
  for (i64 expert = 0; expert < experts; ++expert) {
    Panels of_expert = all;
    of_expert.count /= experts, of_expert.data = all.panel(expert * of_expert.count);
    multiply_all(rows[expert], inputs, of_expert,
                 {width, bias ? bias + expert * width : nullptr, Activation::none, false});
  }
}

}  // namespace ad
