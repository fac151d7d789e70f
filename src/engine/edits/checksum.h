#pragma once

#include <ATen/core/Tensor.h>

namespace shardine::detail {

/// A checksum of a tensor of bytes, at the speed of memory. It is a scalar on the same device.
at::Tensor checksum_of(const at::Tensor& bytes);

}  // namespace shardine::detail
