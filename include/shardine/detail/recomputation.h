#pragma once

// Keeps what a unit's forward needs to run again in the backward.

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <type_traits>
#include <vector>

namespace shardine::detail {

class UnitModule;

/// Lives during a forward of the unit, which then saves no tensor for its backward. When that asks
/// for one, `forward` runs and makes them all. It must own its arguments, whose tensors are
/// `inputs`.
class Recomputation {
 public:
  Recomputation(const UnitModule& unit, const std::vector<at::Tensor*>& inputs,
                std::function<void()> forward);
  Recomputation(const Recomputation&) = delete;
  Recomputation& operator=(const Recomputation&) = delete;
  ~Recomputation();

  /// Whether a forward that begins now needs one.
  static bool is_wanted_by(const UnitModule& unit);
  [[noreturn]] static void refuse_argument(const UnitModule& unit);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Whether a copy of it is whole, and compiles.
template <typename T>
consteval bool can_be_kept() {
  if constexpr (!std::is_copy_constructible_v<T> || std::is_polymorphic_v<T>) {
    return false;
  } else if constexpr (requires(T value) { value.clear(), sizeof(typename T::value_type); }) {
    return std::is_copy_constructible_v<typename T::value_type>;
  } else {
    return true;
  }
}

/// A pointer may dangle by the time of the backward. Text is taken to be a literal.
template <typename T>
bool points_elsewhere(const T& argument) {
  if constexpr (std::is_pointer_v<T> && !std::is_same_v<T, const char*> &&
                !std::is_function_v<std::remove_pointer_t<T>>) {
    return argument != nullptr;
  } else {
    return false;
  }
}

/// An argument as it was before the forward. Each recomputation gets a copy to write to.
template <typename T>
struct KeptArgument {
  explicit KeptArgument(T argument) : value(std::move(argument)) {}
  [[nodiscard]] T copy() const { return value; }
  T value;
};

/// A view, such as `IntArrayRef`, with its elements.
template <typename T>
  requires std::is_trivially_copyable_v<T> && requires(T view) { T(view.data(), view.size()); }
struct KeptArgument<T> {
  explicit KeptArgument(const T& view) : value(view.begin(), view.end()) {}
  [[nodiscard]] T copy() { return T(value.data(), value.size()); }
  c10::SmallVector<std::remove_cvref_t<decltype(*std::declval<T>().data())>, 4> value;
};

/// How a recomputation passes what the forward got as `Argument&&`.
template <typename Argument>
using PassedAgain =
    std::conditional_t<std::is_same_v<std::decay_t<Argument>, std::remove_cvref_t<Argument>>,
                       Argument, std::decay_t<Argument>>;

}  // namespace shardine::detail
