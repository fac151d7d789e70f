#pragma once

// The plain values of torch.export's schema, from its JSON. torch ships C++ types for it too, but
// their reader drops a kind of argument that it does not know, which we must refuse by name.

#include "checkpoint/format/archive.h"

#include <ATen/core/ivalue.h>

namespace shardine::detail {

inline constexpr int64_t kSchemaMajor = 8;

/// A member of one of the schema's unions, such as `{"as_int": 3}`.
struct Choice {
  explicit Choice(const Json& json);
  std::string kind;
  const Json& value;
};

c10::ScalarType dtype_in(const Json& code);
c10::Device device_in(const Json& json);
/// An argument that is no list, and refers to no other value.
c10::IValue constant_in(const std::string& kind, const Json& value);
/// From the `TensorMeta` of a weight.
StoredView view_in(const Json& meta);

}  // namespace shardine::detail
