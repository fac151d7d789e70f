#pragma once

// How a thread loads and stores its elements of one array, in each `Format`.

#include "optim/grid/table.h"

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <tuple>
#include <type_traits>

namespace shardine::detail::grid {

/// Elements of a known type, `kWidth` of them in one aligned access.
template <typename E, int kWidth>
class Vectors {
 public:
  using Number = std::conditional_t<std::is_same_v<E, double>, double, float>;
  using Values = std::array<Number, kWidth>;

  Vectors() = default;
  C10_HOST_DEVICE Vectors(const Array& array, int64_t begin)
      : data_(array.data != nullptr ? static_cast<E*>(array.data) + begin : nullptr) {}

  [[nodiscard]] C10_HOST_DEVICE bool is_kept() const { return data_ != nullptr; }
  [[nodiscard]] C10_HOST_DEVICE Number rounded(Number value) const { return static_cast<E>(value); }

  [[nodiscard]] C10_HOST_DEVICE Values load(int at) const {
    const Vector vector = *address_of(at);
    Values values;
    for (int i = 0; i < kWidth; ++i) {
      values[i] = vector.elements[i];
    }
    return values;
  }

  C10_HOST_DEVICE void store(int at, const Values& values) const {
    Vector vector;
    for (int i = 0; i < kWidth; ++i) {
      vector.elements[i] = static_cast<E>(values[i]);
    }
    *address_of(at) = vector;
  }

 private:
  struct alignas(sizeof(E) * kWidth) Vector {
    std::array<E, kWidth> elements;
  };

  [[nodiscard]] C10_HOST_DEVICE Vector* address_of(int at) const {
    auto* address = reinterpret_cast<Vector*>(data_ + at);
#ifdef __CUDA_ARCH__
    __builtin_assume(__isGlobal(address));  // a pointer from a table would else be a generic one
#endif
    return address;
  }

  E* data_ = nullptr;
};

/// Calls `action` with a value of the type that an array holds, which is not double.
template <typename Action>
C10_HOST_DEVICE auto with_element(Element element, const Action& action) {
  if (element == Element::kFloat) {
    return action(float{});
  }
  return element == Element::kBFloat16 ? action(c10::BFloat16{}) : action(c10::Half{});
}

/// Single elements, whose type is known only at run time.
class Scalars {
 public:
  using Values = std::array<float, 1>;

  Scalars() = default;
  C10_HOST_DEVICE Scalars(const Array& array, int64_t begin) : array_(array), begin_(begin) {}

  [[nodiscard]] C10_HOST_DEVICE bool is_kept() const { return array_.data != nullptr; }
  [[nodiscard]] C10_HOST_DEVICE float rounded(float value) const {
    return with_element(array_.element,
                        [&](auto type) -> float { return static_cast<decltype(type)>(value); });
  }
  [[nodiscard]] C10_HOST_DEVICE Values load(int at) const {
    return with_element(array_.element, [&](auto type) {
      return Vectors<decltype(type), 1>(array_, begin_).load(at);
    });
  }
  C10_HOST_DEVICE void store(int at, const Values& values) const {
    with_element(array_.element,
                 [&](auto type) { Vectors<decltype(type), 1>(array_, begin_).store(at, values); });
  }

 private:
  Array array_;
  int64_t begin_ = 0;
};

/// The operands of a format: `Weights` for the parameter and its gradient, `State` for the rest.
template <typename W, typename S = W, bool kMaster = false>
struct Operands {
  using Weights = W;
  using State = S;
  static constexpr bool kMayHaveMaster = kMaster;
  static constexpr int kWidth = std::tuple_size_v<typename W::Values>;
};

template <typename E>
using Plain = Operands<Vectors<E, kVectorBytes / sizeof(E)>>;
template <typename E, int kWidth = kVectorBytes / sizeof(float)>
using WithMaster = Operands<Vectors<E, kWidth>, Vectors<float, kWidth>, true>;

/// By the index of a `Format`, up to `kCoded`.
template <size_t kFormat>
using OperandsOf = std::tuple_element_t<
    kFormat, std::tuple<Plain<float>, Plain<c10::BFloat16>, Plain<c10::Half>,
                        WithMaster<c10::BFloat16>, WithMaster<c10::Half>,
                        Operands<Scalars, Scalars, true>, Operands<Vectors<double, 1>>>>;

}  // namespace shardine::detail::grid
