#pragma once

// ATen's operations on lists of tensors. A second operand is a list, a tensor or a scalar.

#include <ATen/ops/_chunk_cat.h>
#include <ATen/ops/_foreach_abs.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_clamp_max.h>
#include <ATen/ops/_foreach_clamp_min.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_div.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_sqrt.h>
#include <ATen/ops/_foreach_sub.h>

#include <array>
#include <map>
#include <vector>

namespace shardine::detail {

inline auto foreach_abs(at::TensorList a) { return at::_foreach_abs(a); }
inline auto foreach_sqrt(at::TensorList a) { return at::_foreach_sqrt(a); }
auto foreach_add(at::TensorList a, const auto& b) { return at::_foreach_add(a, b); }
auto foreach_sub(at::TensorList a, const auto& b) { return at::_foreach_sub(a, b); }
auto foreach_mul(at::TensorList a, const auto& b) { return at::_foreach_mul(a, b); }
auto foreach_div(at::TensorList a, const auto& b) { return at::_foreach_div(a, b); }
auto foreach_clamp_max(at::TensorList a, const auto& b) { return at::_foreach_clamp_max(a, b); }
auto foreach_clamp_min(at::TensorList a, const auto& b) { return at::_foreach_clamp_min(a, b); }

/// CUDA's kernel takes one dtype for each list.
inline void foreach_copy_(at::TensorList targets, at::TensorList sources) {
  std::map<std::pair<at::ScalarType, at::ScalarType>, std::array<std::vector<at::Tensor>, 2>> lists;
  for (size_t index = 0; index < targets.size(); ++index) {
    auto& [to, from] = lists[{targets[index].scalar_type(), sources[index].scalar_type()}];
    to.push_back(targets[index]);
    from.push_back(sources[index]);
  }
  for (const auto& [dtypes, list] : lists) {
    at::_foreach_copy_(list[0], list[1]);
  }
}
inline void foreach_add_(at::TensorList a, at::TensorList b) { at::_foreach_add_(a, b); }
inline void foreach_mul_(at::TensorList a, const at::Tensor& b) { at::_foreach_mul_(a, b); }

/// Splits each tensor's dim 0 into as many chunks as `rows` has rows, padded with zeros, and puts
/// the i-th chunks of all into row i.
inline void chunk_cat(at::TensorList tensors, at::Tensor rows) {
  at::_chunk_cat_out(rows, tensors, /*dim=*/0, rows.size(0));
}

}  // namespace shardine::detail
