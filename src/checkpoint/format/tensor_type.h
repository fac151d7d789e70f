#pragma once

#include "checkpoint/format/json.h"

#include <c10/core/ScalarType.h>

#include <optional>
#include <tuple>
#include <vector>

namespace shardine::detail {

inline constexpr size_t kMostDimensions = 64;

/// A dtype and a shape, as files state them.
struct TensorType {
  c10::ScalarType dtype = c10::kFloat;
  std::vector<int64_t> shape = {};
  /// A file's name for a dtype that cannot be loaded, such as "F4". The tensor is then its bytes.
  std::string unsupported = {};

  /// From the members "dtype" and "shape". Throws a `Fault` unless its bytes can be counted.
  static TensorType from(const Json& json);
  [[nodiscard]] Json json() const;
  /// "F32[5, 7]".
  [[nodiscard]] std::string text() const;

  /// A scalar has one row.
  [[nodiscard]] int64_t rows() const { return shape.empty() ? 1 : shape[0]; }
  [[nodiscard]] int64_t row_bytes() const;
  [[nodiscard]] int64_t bytes() const { return rows() * row_bytes(); }
  [[nodiscard]] TensorType with_shape(std::vector<int64_t> sizes) const {
    return {.dtype = dtype, .shape = std::move(sizes), .unsupported = unsupported};
  }
  /// As a safetensors file stores it. That format has no complex128, so we store pairs of doubles.
  [[nodiscard]] TensorType in_file() const;

  static auto fields(auto& self) { return std::tie(self.dtype, self.shape, self.unsupported); }
  bool operator==(const TensorType&) const = default;
};

/// Whether a cast to another such dtype keeps its meaning. An 8-bit float has none without its
/// scale.
inline bool is_plain_float(c10::ScalarType dtype) {
  return c10::isFloatingType(dtype) && c10::elementSize(dtype) > 1;
}

/// The name that safetensors gives it, or none if it cannot be saved.
std::optional<std::string_view> file_name_of(c10::ScalarType dtype);

/// The reverse.
std::optional<c10::ScalarType> dtype_named(std::string_view name);

}  // namespace shardine::detail
