#pragma once

#include "comm/communicator.h"
#include "engine/policy.h"

#include <shardine/group.h>

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace shardine::detail {

/// Where ranks wait while they shard a model.
const Site& sharding_site();

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

/// Collective: throws on all ranks unless they pass the same lines of options, and hold the same
/// names, shapes and dtypes. Returns whether any tensor is on the meta device, on any rank.
bool check_same_model(const Group& group, const std::string& options,
                      const std::vector<NamedTensor>& tensors);

/// Collective: this rank's rows of rank 0's tensor, in memory of their own at the policy's home.
/// Where rank 0's is on the meta device, the rows come from this rank's tensor.
at::Tensor scatter_rows(const Group& group, const Policy& policy, const at::Tensor& tensor);

/// Collective: gives every buffer rank 0's values, in place where it has memory. Returns the
/// tensors that hold them. Buffers that are sparse, or meta on rank 0, are left alone.
std::vector<at::Tensor> broadcast_buffers(const Group& group,
                                          const std::vector<NamedTensor>& buffers);

/// Throws if distinct parameters lie in the same memory, a tie that sharding would undo.
void check_distinct_memory(const std::vector<NamedTensor>& parameters);

/// Throws if a parameter lies on an accelerator that the policy does not name.
void check_device(const std::string& name, const at::Tensor& tensor, const Policy& policy);

/// Throws unless a parameter that was sharded with `first` can also be part of a unit with
/// `second`.
void check_tie(const std::string& name, const Policy& first, const Policy& second);

}  // namespace shardine::detail
