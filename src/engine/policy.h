#pragma once

#include "sharding/rank_mesh.h"

#include <shardine/policies.h>

#include <optional>
#include <string>

namespace shardine::detail {

/// A unit's options, checked against its ranks.
struct Policy {
  /// Throws `std::invalid_argument` for options that cannot work on these ranks. The options say
  /// how long the rows of the mesh are, and `ranks` in which order they are filled.
  Policy(const ShardOptions& options, const RankMesh& ranks);

  /// The options that ranks must agree on, a line each.
  [[nodiscard]] std::string text() const;
  /// Whether two units with these policies could share a parameter.
  [[nodiscard]] bool treats_weights_as(const Policy& other) const;
  /// For a parameter that is sharded on this dimension, which may count from the end.
  [[nodiscard]] Policy on_dim(int64_t wanted, const std::string& name,
                              c10::IntArrayRef shape) const;
  /// Where new shards go.
  [[nodiscard]] c10::Device home() const { return offload ? c10::kCPU : device; }

  Strategy strategy;
  /// Over which ranks a parameter is sharded. Under `kDdp` each shard group is one rank.
  RankMesh mesh;
  /// Over how many ranks it is sharded between forward and backward: 1 keeps it unsharded, and
  /// `mesh.shards()` frees it. Unset, only the outermost unit keeps it.
  std::optional<int> shards_after_forward;
  MixedPrecisionPolicy precision;
  std::optional<CPUOffloadPolicy> offload;
  /// Without offload, a model computes wherever its shards are moved later.
  c10::Device device;

  // These two are a parameter's own.
  /// The sharded dimension.
  int64_t dim = 0;
  /// Off for a tensor subclass, whose values travel in a form of its own, as another parameter. The
  /// engine then only reduces its gradient.
  bool holds_values = true;
};

}  // namespace shardine::detail
