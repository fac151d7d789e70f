#pragma once

// A number, flag, string or vector of the user's, with its type erased for a checkpoint.

#include <concepts>
#include <cstdint>
#include <functional>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

namespace shardine::detail {

using Plain =
    std::variant<bool, int64_t, double, std::string, std::vector<int64_t>, std::vector<double>>;

template <typename T>
using PlainOf = std::conditional_t<
    std::integral<T> && !std::same_as<T, bool>, int64_t,
    std::conditional_t<std::floating_point<T>, double,
                       std::conditional_t<std::convertible_to<T, std::string>, std::string, T>>>;

template <typename T>
concept IsPlain = std::is_arithmetic_v<T> || std::convertible_to<T, std::string> ||
                  std::same_as<T, std::vector<int64_t>> || std::same_as<T, std::vector<double>>;

/// One of the user's variables. Without `assign` it is a constant, which can only be saved.
struct Variable {
  std::function<Plain()> get;
  /// Whether the value fits the variable's type. Only with `is_real` is it assigned.
  std::function<bool(const Plain&, bool is_real)> assign = {};
};

}  // namespace shardine::detail
