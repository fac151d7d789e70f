#pragma once

// The C++ front end's part in sharding: it finds a module's units, and connects them to the engine.

#include "engine/unit.h"
#include "frontend/early_shards.h"
#include "frontend/model_outline.h"
#include "frontend/module_buffers.h"

#include <shardine/policies.h>
#include <shardine/shard.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace shardine::detail {

struct ShardedModule {
  Group group;
  std::shared_ptr<Unit> root;
  /// In the module's order, each under its first name.
  std::vector<std::pair<std::string, Shard>> shards;
  /// The later names of tied parameters.
  std::vector<std::pair<std::string, Shard>> ties;
  std::vector<NamedTensor> buffers;
  bool is_offloaded;
};

/// Collective. See `shardine::shard`.
ShardedModule shard_module(const torch::nn::Module& module, const Group& group,
                           const ShardOptions& options, EarlyShards* built);
ShardedModule shard_module(const torch::jit::Module& module, const Group& group,
                           const ShardOptions& options, EarlyShards* built);

}  // namespace shardine::detail
