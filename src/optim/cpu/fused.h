#pragma once

#include "optim/rule_table.h"
#include "optim/update.h"

#include <span>

namespace shardine::detail {

/// Whether the one-pass kernels can read this tensor's memory.
bool has_kernel(const at::Tensor& tensor);

/// Runs the updates in one pass over memory.
void run_fused(const RuleRow& rule, std::span<const Update> updates);

/// The sum of the squares of all elements, in double.
double fused_sum_of_squares(std::span<const at::Tensor* const> tensors);

}  // namespace shardine::detail
