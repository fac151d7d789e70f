#pragma once

#include <c10/macros/Macros.h>

#include <cmath>

namespace shardine::detail::grid {

/// One element, with the arithmetic that rules use.
template <typename T>
struct Lane {
  // NOLINTNEXTLINE(*-explicit-constructor)
  C10_HOST_DEVICE constexpr Lane(double number = 0) : value(static_cast<T>(number)) {}
  C10_HOST_DEVICE static Lane of(T exact) {
    Lane lane;
    lane.value = exact;
    return lane;
  }

  C10_HOST_DEVICE friend Lane operator+(Lane a, Lane b) { return of(a.value + b.value); }
  C10_HOST_DEVICE friend Lane operator-(Lane a, Lane b) { return of(a.value - b.value); }
  C10_HOST_DEVICE friend Lane operator*(Lane a, Lane b) { return of(a.value * b.value); }
  C10_HOST_DEVICE friend Lane operator/(Lane a, Lane b) { return of(a.value / b.value); }
  C10_HOST_DEVICE friend Lane sqrt(Lane a) { return of(std::sqrt(a.value)); }
  C10_HOST_DEVICE friend Lane abs(Lane a) { return of(std::fabs(a.value)); }
  // NaN wins, as in torch.
  C10_HOST_DEVICE friend Lane maximum(Lane a, Lane b) {
    return a.value > b.value || std::isnan(a.value) ? a : b;
  }
  C10_HOST_DEVICE friend Lane minimum(Lane a, Lane b) {
    return a.value < b.value || std::isnan(a.value) ? a : b;
  }
  C10_HOST_DEVICE friend Lane by_sign(Lane a, Lane negative, Lane zero, Lane positive) {
    if (a.value > 0) {
      return positive;
    }
    return a.value < 0 ? negative : zero;
  }

  T value;
};

}  // namespace shardine::detail::grid
