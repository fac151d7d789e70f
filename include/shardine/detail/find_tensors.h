#pragma once

// Finds the tensors in what a unit takes and returns, whatever its type.

#include <ATen/core/Tensor.h>

#include <ranges>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace shardine::detail {

/// Converts to anything, to count the members of an aggregate.
struct AnyMember {
  template <typename T>
  operator T() const;  // NOLINT(*-explicit-constructor)
};

template <typename T, typename... Members>
consteval size_t member_count() {
  if constexpr (sizeof...(Members) < 9 && requires { T{Members{}..., AnyMember{}}; }) {
    return member_count<T, Members..., AnyMember>();
  } else {
    return sizeof...(Members);
  }
}

template <typename T>
auto members_of(T& value) {
  // clang-format off
  constexpr size_t kCount = member_count<T>();
  static_assert(kCount <= 8, "A unit's result has too many members. Give it a method `auto tensors() { return std::tie(...); }`.");
  if constexpr (kCount == 1) { auto& [a] = value; return std::tie(a); }
  else if constexpr (kCount == 2) { auto& [a, b] = value; return std::tie(a, b); }
  else if constexpr (kCount == 3) { auto& [a, b, c] = value; return std::tie(a, b, c); }
  else if constexpr (kCount == 4) { auto& [a, b, c, d] = value; return std::tie(a, b, c, d); }
  else if constexpr (kCount == 5) { auto& [a, b, c, d, e] = value; return std::tie(a, b, c, d, e); }
  else if constexpr (kCount == 6) { auto& [a, b, c, d, e, f] = value; return std::tie(a, b, c, d, e, f); }
  else if constexpr (kCount == 7) { auto& [a, b, c, d, e, f, g] = value; return std::tie(a, b, c, d, e, f, g); }
  else if constexpr (kCount == 8) { auto& [a, b, c, d, e, f, g, h] = value; return std::tie(a, b, c, d, e, f, g, h); }
  else { return std::tuple(); }
  // clang-format on
}

/// Whether an argument of this type is known to hold tensors, and can be copied to cast them.
template <typename T>
consteval bool holds_tensors() {
  // NOLINTNEXTLINE(*-branch-clone)
  if constexpr (!std::is_copy_constructible_v<T> || std::is_const_v<T> || std::is_reference_v<T>) {
    return false;
  } else if constexpr (std::is_same_v<T, at::Tensor> || requires(T value) { value.tensors(); }) {
    return true;
  } else if constexpr (
      requires(T value) {
        value.clear();
        value.begin();
      } ||
      requires(T value) {
        value.reset();
        value.value();
      }) {
    return holds_tensors<typename T::value_type>();  // a container that owns, or an optional
  } else if constexpr (requires { sizeof(std::tuple_size<T>); }) {
    return []<size_t... kIndices>(std::index_sequence<kIndices...>) {
      return (holds_tensors<std::tuple_element_t<kIndices, T>>() || ...);
    }(std::make_index_sequence<std::tuple_size_v<T>>());
  } else {
    return false;
  }
}

/// Finds the tensors in a forward's result. An argument may also hold what this cannot look into.
template <bool kIsResult = true, typename T>
void find_tensors(T& value, std::vector<at::Tensor*>& found) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    if (value.defined()) {
      found.push_back(&value);
    }
  } else if constexpr (std::is_scalar_v<T> || std::is_const_v<T> ||
                       (!kIsResult && !holds_tensors<T>())) {
    // A number or the key of a map.
  } else if constexpr (requires { value.tensors(); }) {
    auto tensors = value.tensors();
    find_tensors(tensors, found);
  } else if constexpr (requires {
                         value.has_value();
                         *value;
                       }) {
    if (value.has_value()) {
      find_tensors<kIsResult>(*value, found);
    }
  } else if constexpr (std::ranges::range<T>) {
    for (auto& element : value) {
      find_tensors<kIsResult>(element, found);
    }
  } else if constexpr (requires { sizeof(std::tuple_size<T>); }) {
    std::apply([&](auto&... elements) { (find_tensors<kIsResult>(elements, found), ...); }, value);
  } else {
    static_assert(
        std::is_aggregate_v<T>,
        "Shardine cannot find the tensors in this result of a unit. Return tensors in structs, "
        "tuples and "
        "containers, or give the type a method `auto tensors() { return std::tie(...); }`.");
    auto members = members_of(value);
    find_tensors(members, found);
  }
}

}  // namespace shardine::detail
