#pragma once

#include <ATen/core/Tensor.h>

#include <exception>
#include <memory>
#include <optional>
#include <ranges>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace c10 {
struct IValue;
}  // namespace c10

namespace shardine::detail {

struct Call;
struct Unit;

std::shared_ptr<Call> enter_unit(const std::shared_ptr<Unit>& unit);
void leave_unit(const std::shared_ptr<Call>& call, const std::vector<at::Tensor*>& outputs);
void leave_unit(const std::shared_ptr<Call>& call, c10::IValue& output);
/// Call it while the exception is being handled.
void leave_unit_by_error(const std::shared_ptr<Call>& call) noexcept;

/// Whether the unit casts its arguments, and the casts. They replace tensors and edit none.
bool casts_inputs(const Unit& unit);
void cast_inputs(const Unit& unit, const std::vector<at::Tensor*>& inputs);
void cast_inputs(const Unit& unit, c10::IValue& input);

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

/// A copy with its tensors cast, or else a reference.
template <typename Argument>
decltype(auto) cast_argument(const Unit& unit, Argument&& argument) {  // NOLINT(*-std-forward)
  using T = std::remove_cvref_t<Argument>;
  if constexpr (std::is_same_v<T, std::vector<c10::IValue>>) {
    T copy = argument;
    for (auto& value : copy) {
      cast_inputs(unit, value);
    }
    return copy;
  } else if constexpr (holds_tensors<T>()) {
    T copy = argument;
    std::vector<at::Tensor*> tensors;
    find_tensors<false>(copy, tensors);
    cast_inputs(unit, tensors);
    return copy;
  } else {
    return std::forward<Argument>(argument);
  }
}

/// Runs `forward` as a call of `unit`. Without a unit, the model is not sharded and it just runs.
template <typename Forward, typename... Arguments>
auto call_unit(const std::shared_ptr<Unit>& unit, const Forward& forward,
               Arguments&&... arguments) {
  using Result = std::decay_t<decltype(forward(std::forward<Arguments>(arguments)...))>;
  static_assert(!std::is_void_v<Result>, "A unit must return the tensors that it computes.");
  if (!unit) {
    return Result(forward(std::forward<Arguments>(arguments)...));
  }
  const std::shared_ptr<Call> call = enter_unit(unit);
  Result result = [&]() -> Result {
    try {
      if (!casts_inputs(*unit)) {
        return forward(std::forward<Arguments>(arguments)...);
      }
      return [&](auto&&... cast) -> Result {
        return forward(static_cast<Arguments&&>(cast)...);
      }(cast_argument(*unit, std::forward<Arguments>(arguments))...);
    } catch (...) {
      leave_unit_by_error(call);
      throw;
    }
  }();
  if constexpr (std::is_same_v<Result, c10::IValue>) {
    leave_unit(call, result);
  } else {
    std::vector<at::Tensor*> outputs;
    find_tensors(result, outputs);
    leave_unit(call, outputs);
  }
  return result;
}

}  // namespace shardine::detail
