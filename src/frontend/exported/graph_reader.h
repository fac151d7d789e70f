#pragma once

#include "checkpoint/format/archive.h"
#include "frontend/exported/graph.h"

namespace shardine::detail {

inline constexpr int64_t kLongestGraph = 500'000'000;
inline constexpr size_t kMostNodes = 1'000'000;
inline constexpr int kMostModuleDepth = 64;

/// The program of a `torch.export.save` file. It calls no operator, and throws a `Fault` for what
/// could not run.
Graph read_graph(const Archive& archive);

}  // namespace shardine::detail
