#pragma once

#include "frontend/exported/graph.h"

#include <shardine/detail/unit_module.h>

namespace shardine::detail {

/// The submodules of an exported model. They hold its weights and modes, and have no forward.
struct ModuleTree {
  /// By path. The model itself is not among them.
  std::map<std::string, std::shared_ptr<torch::nn::Module>> modules;
  std::map<std::string, std::shared_ptr<UnitModule>> units;
};

/// Registers the graph's parameters and buffers under `root`, with a unit for each repeated block.
ModuleTree build_modules(const Graph& graph, torch::nn::Module& root);

}  // namespace shardine::detail
