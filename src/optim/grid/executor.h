#pragma once

#include "optim/rule_table.h"
#include "optim/update.h"

#include <span>

namespace shardine::detail {

/// Whether the tensor is on an accelerator whose one-pass kernels can read it.
bool has_grid_kernel(const at::Tensor& tensor);

/// Whether two dense tensors of one shape have their elements in the same order.
bool have_same_layout(const at::Tensor& a, const at::Tensor& b);

/// Runs the updates as one kernel for each device and `grid::Format`. All tensors of an
/// update must have the same layout.
void run_on_grid(const RuleRow& rule, std::span<const Update> updates);

/// The sum of the squares of all elements of tensors on one device, as a double there.
at::Tensor squares_on_grid(std::span<const at::Tensor* const> tensors);

}  // namespace shardine::detail
