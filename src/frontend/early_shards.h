#pragma once

// Note [Building in shards]
// `unit()` is the first moment at which a block is complete. Inside a builder it scatters rank 0's
// weights there and frees them, so a rank holds its shards and one unit. Names and ties are known
// only when the builder returns, and the model is then sharded as any other, from these shards.

#include "engine/policy.h"

#include <shardine/shard.h>

#include <c10/util/FunctionRef.h>

#include <unordered_map>

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace shardine::detail {

/// The shards of the units that a builder has made.
class EarlyShards {
 public:
  /// Collective: runs the builder. Afterwards the weights of its units are on the meta device.
  EarlyShards(const Group& group, const ShardOptions& options, c10::function_ref<void()> build);

  /// Collective: shards the weights of a new unit.
  void add(const torch::nn::Module& unit);
  /// Gives up this rank's shard of a weight, if it has one. It is sharded on dimension 0.
  std::optional<Shard> take(const at::Tensor& weight);

 private:
  Group group_;
  std::optional<Policy> policy_;
  std::unordered_map<const c10::TensorImpl*, std::pair<at::Tensor, Shard>> shards_;
};

}  // namespace shardine::detail
