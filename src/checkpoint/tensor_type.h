#pragma once

#include "checkpoint/json.h"

#include <c10/core/ScalarType.h>

#include <optional>
#include <vector>

namespace shardine::detail {

inline constexpr size_t kMostDimensions = 64;

/// A dtype and a shape, as files state them.
struct TensorType {
  c10::ScalarType dtype = c10::kFloat;
  std::vector<int64_t> shape = {};

  /// From the members "dtype" and "shape". Throws a `Fault` unless its bytes can be counted.
  static TensorType from(const Json& json);
  [[nodiscard]] Json json() const;
  /// "F32[5, 7]".
  [[nodiscard]] std::string text() const;

  /// A scalar has one row.
  [[nodiscard]] int64_t rows() const { return shape.empty() ? 1 : shape[0]; }
  [[nodiscard]] int64_t row_bytes() const;
  [[nodiscard]] int64_t bytes() const { return rows() * row_bytes(); }
  [[nodiscard]] TensorType with_rows(int64_t rows) const;
  /// As it stands in a safetensors file, which has no complex128: that goes as pairs of doubles.
  [[nodiscard]] TensorType in_file() const;

  bool operator==(const TensorType&) const = default;
};

/// The name that safetensors gives it, or none if it cannot be saved.
std::optional<std::string_view> file_name_of(c10::ScalarType dtype);

}  // namespace shardine::detail
