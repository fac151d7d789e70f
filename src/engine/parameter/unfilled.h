#pragma once

// Memory for a tensor that leaves the meta device is marked, so that a forward can tell whether
// anything has filled it since.

#include <ATen/core/Tensor.h>

#include <string>

namespace shardine::detail {

/// Writes NaN, or a fixed byte where the dtype has no NaN.
void mark_unfilled(const at::Tensor& tensor);

/// Whether any NaN is left, or that byte everywhere. It makes the host wait for the device.
bool is_unfilled(const at::Tensor& tensor);

/// `what` is such as "the weight 'head.bias'".
[[noreturn]] void refuse_unfilled(const std::string& what);

}  // namespace shardine::detail
