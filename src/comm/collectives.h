#pragma once

// Blocking exchanges of dense host tensors. Each must follow a meeting that agreed on the shapes.

#include "comm/communicator.h"
#include "comm/cut.h"

#include <ATen/core/Tensor.h>

namespace shardine::detail {

/// The bytes of `rank`'s rows in a dense tensor whose outermost dimension is dim 0.
at::Tensor bytes_of_rows(const at::Tensor& whole, const Cut& cut, int rank);

/// Overwrites each tensor with that of rank `from`.
void broadcast_in_place(Communicator& communicator, const Site& site, at::TensorList tensors,
                        int from);

/// A tensor's shape and dtype, for ranks to compare: "float[5, 7]".
std::string describe(at::IntArrayRef shape, at::ScalarType dtype);

/// A contiguous copy in host memory.
at::Tensor host_copy(const at::Tensor& tensor);

}  // namespace shardine::detail
