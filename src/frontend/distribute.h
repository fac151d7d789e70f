#pragma once

// Shards a model that `check_model` has passed, for both front ends.

#include "frontend/model_outline.h"

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace shardine::detail {

/// What a front end does for each parameter, since only it knows its kind of module.
struct ParameterSteps {
  /// The tensor that has its first values, or one on the meta device if this rank has none.
  std::function<at::Tensor(const at::Tensor& parameter)> first_value;
  /// Frees the parameter's memory, and hands it to the engine with this rank's shard. A tensor
  /// subclass gets none, since it splits itself.
  std::function<void(const ParameterOutline& parameter, at::Tensor shard)> take_over;
  /// A shard that it has on every rank already, if any. Collective.
  std::function<at::Tensor(const ParameterOutline& parameter)> ready_shard = {};
};

/// Collective: shares the buffers, and gives each rank its shard of rank 0's parameters, in memory
/// of its own. Where rank 0's is on the meta device, the shard comes from this rank's parameter.
void distribute_model(const ModelOutline& model, const ParameterSteps& steps);

/// Collective: gives every buffer rank 0's values, and moves it from the CPU to `device`. It stays
/// the same tensor. One that is sparse, or on the meta device on rank 0, keeps its values.
void share_buffers(const Group& group, const std::vector<NamedTensor>& buffers, at::Device device);

/// Moves a tensor, which may be undefined, for all who hold it.
void move_in_place(const at::Tensor& tensor, at::Device device);

}  // namespace shardine::detail
