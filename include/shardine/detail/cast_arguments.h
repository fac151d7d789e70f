#pragma once

// Casts a unit's arguments, so that what the unit writes to them still reaches its caller.

#include <shardine/detail/find_tensors.h>

#include <c10/util/FunctionRef.h>

#include <memory>
#include <type_traits>
#include <vector>

namespace c10 {
struct IValue;
}  // namespace c10

namespace shardine::detail {

struct Unit;

bool casts_inputs(const Unit& unit);

/// A copy of a tuple, list or dict with each part replaced. Any other value is returned as it is.
c10::IValue with_parts_replaced(const c10::IValue& value,
                                c10::function_ref<c10::IValue(const c10::IValue&)> replace);

/// The casts of one call.
class InputCasts {
 public:
  explicit InputCasts(const Unit& unit);
  InputCasts(const InputCasts&) = delete;
  InputCasts& operator=(const InputCasts&) = delete;
  ~InputCasts();

  /// These replace floating-point tensors by copies.
  void cast(const std::vector<at::Tensor*>& tensors);
  void cast(c10::IValue& value);
  /// Puts the originals back where the copies still are.
  void restore(const std::vector<at::Tensor*>& tensors) const;
  /// Makes in the originals the edits that the unit has made in the copies.
  void write_back() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// One argument during the call. This one has nothing to cast.
template <typename Argument>
class CastArgument {
 public:
  CastArgument(InputCasts& /*casts*/, std::remove_reference_t<Argument>& argument)
      : argument_(argument) {}
  Argument&& get() { return static_cast<Argument&&>(argument_); }

 private:
  std::remove_reference_t<Argument>& argument_;
};

template <typename Argument>
  requires std::is_same_v<std::remove_cvref_t<Argument>, std::vector<c10::IValue>>
class CastArgument<Argument> {
  using Values = std::remove_cvref_t<Argument>;

 public:
  CastArgument(InputCasts& casts, Values values) : values_(std::move(values)) {
    for (auto& value : values_) {
      casts.cast(value);
    }
  }
  Argument&& get() { return static_cast<Argument&&>(values_); }

 private:
  Values values_;
};

template <typename T>
constexpr bool kHoldsTensors = holds_tensors<T>();

/// A container that the unit may write to is the caller's own, with copies in it for the time of
/// the call. Anything else is copied, and a tensor that the unit assigns to is assigned afterwards.
template <typename Argument>
  requires kHoldsTensors<std::remove_cvref_t<Argument>>
class CastArgument<Argument> {
  using Value = std::remove_cvref_t<Argument>;
  static constexpr bool kIsWritable = std::is_same_v<Argument, Value&>;
  static constexpr bool kIsTensor = std::is_same_v<Value, at::Tensor>;

 public:
  CastArgument(InputCasts& casts, std::remove_reference_t<Argument>& argument)
      : casts_(casts), argument_(argument), value_(argument) {
    casts_.cast(tensors());
  }
  CastArgument(const CastArgument&) = delete;
  CastArgument& operator=(const CastArgument&) = delete;
  ~CastArgument() {
    if constexpr (kIsWritable) {
      casts_.restore(tensors());
    }
    if constexpr (kIsTensor && kIsWritable) {
      if (!value_.is_same(argument_)) {
        argument_ = value_;
      }
    }
  }

  Argument&& get() { return static_cast<Argument&&>(value_); }

 private:
  std::vector<at::Tensor*> tensors() {
    std::vector<at::Tensor*> found;
    find_tensors<false>(value_, found);
    return found;
  }

  InputCasts& casts_;
  std::remove_reference_t<Argument>& argument_;
  std::conditional_t<kIsWritable && !kIsTensor, Value&, Value> value_;
};

}  // namespace shardine::detail
