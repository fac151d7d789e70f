#include "frontend/exported/numbers.h"

#include "checkpoint/format/json.h"

#include <c10/util/generic_math.h>

#include <cmath>
#include <map>

namespace shardine::detail {
namespace {

using Numbers = std::span<const Number>;

bool are_whole(Numbers x) { return !x[0].isFloatingPoint() && !x[1].isFloatingPoint(); }

/// Integers are computed in twice their width, so that an overflow shows.
__extension__ using Wide = __int128;

Number narrowed(auto value) {
  if (!(value >= -0x1p63L && value < 0x1p63L)) {
    throw Fault("a size of the graph overflows");
  }
  return static_cast<int64_t>(value);
}

template <auto kOperation>
Number arithmetic(Numbers x) {
  return are_whole(x) ? narrowed(kOperation(Wide{x[0].toLong()}, Wide{x[1].toLong()}))
                      : Number(kOperation(x[0].toDouble(), x[1].toDouble()));
}

template <auto kOperation>
Number comparison(Numbers x) {
  return are_whole(x) ? kOperation(x[0].toLong(), x[1].toLong())
                      : kOperation(x[0].toDouble(), x[1].toDouble());
}

template <auto kOperation>
Number bitwise(Numbers x) {
  const int64_t bits = kOperation(x[0].toLong(), x[1].toLong());
  return x[0].isBoolean() && x[1].isBoolean() ? Number(bits != 0) : Number(bits);
}

template <auto kRound>
Number rounded(Numbers x) {
  return x[0].isFloatingPoint() ? narrowed(kRound(x[0].toDouble())) : Number(x[0].toLong());
}

template <typename T>
T divisor(T number) {
  return number != 0 ? number : throw Fault("the graph divides a size by zero");
}

constexpr auto kFloorDivide = []<typename T>(T a, T b) -> T {
  if constexpr (std::is_same_v<T, double>) {
    return c10::div_floor_floating(a, divisor(b));
  } else {
    const T quotient = a / divisor(b);
    return quotient - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
  }
};

Number power(Numbers x) {
  const long double result = std::pow(static_cast<long double>(x[0].toDouble()), x[1].toDouble());
  return are_whole(x) && x[1].toLong() >= 0 ? narrowed(std::round(result))
                                            : Number(std::pow(x[0].toDouble(), x[1].toDouble()));
}

Number two_to(const Number& exponent) { return power(std::array{Number(2), exponent}); }

Number negated(Numbers x) { return arithmetic<std::minus<>{}>(std::array{Number(0), x[0]}); }

}  // namespace

const NumberFunction* number_function(std::string_view name) {
  static const std::map<std::string_view, NumberFunction> kFunctions{
      {"add", {2, arithmetic<std::plus<>{}>}},
      {"sub", {2, arithmetic<std::minus<>{}>}},
      {"mul", {2, arithmetic<std::multiplies<>{}>}},
      {"floordiv", {2, arithmetic<kFloorDivide>}},
      {"mod", {2, arithmetic<[](auto a, auto b) { return a - (b * kFloorDivide(a, b)); }>}},
      {"max", {2, arithmetic<[](auto a, auto b) { return a < b ? b : a; }>}},
      {"min", {2, arithmetic<[](auto a, auto b) { return b < a ? b : a; }>}},
      {"truediv",
       {2, [](Numbers x) { return Number(x[0].toDouble() / divisor(x[1].toDouble())); }}},
      {"pow", {2, power}},
      {"lshift",
       {2,
        [](Numbers x) { return arithmetic<std::multiplies<>{}>(std::array{x[0], two_to(x[1])}); }}},
      {"rshift",
       {2, [](Numbers x) { return arithmetic<kFloorDivide>(std::array{x[0], two_to(x[1])}); }}},
      {"eq", {2, comparison<std::equal_to<>{}>}},
      {"ne", {2, comparison<std::not_equal_to<>{}>}},
      {"lt", {2, comparison<std::less<>{}>}},
      {"le", {2, comparison<std::less_equal<>{}>}},
      {"gt", {2, comparison<std::greater<>{}>}},
      {"ge", {2, comparison<std::greater_equal<>{}>}},
      {"and_", {2, bitwise<std::bit_and<>{}>}},
      {"or_", {2, bitwise<std::bit_or<>{}>}},
      {"not", {1, [](Numbers x) { return Number(!x[0].toBool()); }}},
      {"ite", {3, [](Numbers x) { return x[0].toBool() ? x[1] : x[2]; }}},
      {"neg", {1, negated}},
      {"pos", {1, [](Numbers x) { return x[0]; }}},
      {"abs", {1, [](Numbers x) { return x[0].toDouble() < 0 ? negated(x) : x[0]; }}},
      {"float", {1, [](Numbers x) { return Number(x[0].toDouble()); }}},
      {"sqrt", {1, [](Numbers x) { return Number(std::sqrt(x[0].toDouble())); }}},
      {"int", {1, rounded<[](double a) { return std::trunc(a); }>}},
      {"trunc", {1, rounded<[](double a) { return std::trunc(a); }>}},
      {"floor", {1, rounded<[](double a) { return std::floor(a); }>}},
      {"ceil", {1, rounded<[](double a) { return std::ceil(a); }>}},
      {"round", {1, rounded<[](double a) { return std::nearbyint(a); }>}},
  };
  name.remove_prefix(name.rfind('.') + 1);
  for (const std::string_view prefix : {"_sym_", "sym_"}) {
    name.remove_prefix(name.starts_with(prefix) ? prefix.size() : 0);
  }
  const auto found = kFunctions.find(name);
  return found != kFunctions.end() ? &found->second : nullptr;
}

}  // namespace shardine::detail
