// Functions of each element of one, two or three operands.
#include "activation.h"
#include "operand.h"

namespace ad {
namespace {

// For what is too rare to deserve a vector version. Working in double leaves no room for libraries to differ.
template <class Function, class... Vectors>
Vec by_lane(Function function, Vectors... vectors) {
  Vec result;
  for (int i = 0; i < kLanes; ++i)
    result.part[i / kRegLanes][i % kRegLanes] =
        function(static_cast<double>(vectors.part[i / kRegLanes][i % kRegLanes])...);
  return result;
}

using Scalar = double (*)(double);
constexpr std::pair<std::string_view, Scalar> kScalars[] = {
    {"sqrt", std::sqrt}, {"log", std::log}, {"log1p", std::log1p}, {"expm1", std::expm1}, {"cos", std::cos},
    {"sin", std::sin},   {"erf", std::erf}, {"floor", std::floor}, {"trunc", std::trunc}, {"round", std::nearbyint}};

Vec is_equal(Vec a, Vec b) { AD_EACH_PART(a.part[i] == b.part[i] ? Reg{} + 1 : Reg{}); }
Vec choose(Vec flags, Vec yes, Vec no) { AD_EACH_PART(flags.part[i] == 0 ? no.part[i] : yes.part[i]); }

}  // namespace

AD_KERNEL(add) {
  const Operand a(args.tensor()), b(args.tensor());
  map_rows(args.output(), [](Vec x, Vec y) { return x + y; }, a, b);
}

AD_KERNEL(mul) {
  const Operand a(args.tensor()), b(args.tensor());
  map_rows(args.output(), [](Vec x, Vec y) { return x * y; }, a, b);
}

AD_KERNEL(activation) {
  const Operand x(args.matrix("x"));
  const Activation kind = activation_named(args.text());
  map_rows(args.output(), [&](Vec v) { return activate(v, kind); }, x);
}

AD_KERNEL(unary) {
  const Operand x(args.matrix("x"));
  const std::string_view kind = args.text();
  const auto apply = [&](auto function) { map_rows(args.output(), function, x); };
  if (kind == "abs") return apply([](Vec v) { return abs(v); });
  if (kind == "exp") return apply([](Vec v) { return exp(v); });
  if (kind == "tanh") return apply([](Vec v) { return tanh(v); });
  if (kind == "sigmoid") return apply([](Vec v) { return sigmoid(v); });
  for (const auto& known : kScalars)
    if (kind == known.first) return apply([&](Vec v) { return by_lane(known.second, v); });
  require(false, "there is no such kind of unary function");
}

AD_KERNEL(binary) {
  const Operand a(args.tensor()), b(args.tensor());
  const std::string_view kind = args.text();
  const auto apply = [&](auto function) { map_rows(args.output(), function, a, b); };
  if (kind == "sub") return apply([](Vec x, Vec y) { return x - y; });
  if (kind == "div") return apply([](Vec x, Vec y) { return x / y; });
  if (kind == "maximum") return apply([](Vec x, Vec y) { return choose(is_equal(y, y), max(x, y), y); });
  if (kind == "minimum") return apply([](Vec x, Vec y) { return choose(is_equal(y, y), min(x, y), y); });
  if (kind == "eq") return apply(is_equal);
  if (kind == "lt") return apply([](Vec x, Vec y) { return where_less(x, y, splat(1), Vec{}); });
  require(kind == "pow", "there is no such kind of binary function");
  apply([](Vec x, Vec y) { return by_lane([](double base, double power) { return std::pow(base, power); }, x, y); });
}

AD_KERNEL(where) {
  const Operand flags(args.tensor()), a(args.tensor()), b(args.tensor());
  map_rows(args.output(), choose, flags, a, b);
}

}  // namespace ad
