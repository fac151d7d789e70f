#pragma once

// Exchanges of dense tensors. The host waits for those in its memory, the current stream for
// others.

#include "comm/communicator.h"

#include <ATen/core/Tensor.h>

namespace shardine::detail {

class Collectives;

/// Overwrites each tensor in host memory with that of rank `from`, on the control channel. An
/// agreement must have agreed on the shapes.
void broadcast_in_place(Communicator& communicator, const Site& site, at::TensorList tensors,
                        int from);

/// The same from the first member of a subgroup, on its device. Small tensors travel together.
void broadcast_together(Collectives& collectives, const Site& site, at::TensorList tensors);

/// An agreement: every rank's contiguous tensor, stacked. The site's topic must fix their shape,
/// dtype and type of device.
at::Tensor gather_small(Communicator& communicator, const Site& site, const at::Tensor& own);

/// An agreement: each of the `values`, folded over the ranks in order. The site's topic must fix
/// how many they are.
std::vector<double> fold_over(Communicator& communicator, const Site& site,
                              const std::vector<double>& values,
                              c10::function_ref<double(double, double)> fold);

/// A tensor's shape and dtype, for ranks to compare: "float[5, 7]".
std::string describe(at::IntArrayRef shape, at::ScalarType dtype);

/// A contiguous copy in host memory.
at::Tensor host_copy(const at::Tensor& tensor);

}  // namespace shardine::detail
