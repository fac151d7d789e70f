#pragma once

#include "comm/sum.h"
#include "sharding/shard_spec.h"

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <string>

namespace shardine::detail {

/// The reduction of one gradient: each rank ends with the scaled sum of its own shard. All ranks
/// offer the same reductions in the same order.
struct Reduction {
  ShardSpec spec;
  at::ScalarType dtype;
  at::Device device;
  double scale;
  /// This rank's unsharded gradient, in packed form; undefined if it has none. For a
  /// bucket it may have a narrower dtype.
  at::Tensor gradient;
  /// Where the sum goes, on that device or on the host. Called once, and only if some rank has a
  /// gradient.
  std::function<SumTarget()> target;
  /// Its unit's name, for the profiler.
  std::string unit;

  [[nodiscard]] Range bytes(int rank) const { return spec.bytes(rank, c10::elementSize(dtype)); }
  /// The start of `rank`'s rows in this rank's gradient; null if it has none.
  [[nodiscard]] const std::byte* rows_for(int rank) const {
    return gradient.defined()
               ? static_cast<const std::byte*>(gradient.const_data_ptr()) + bytes(rank).begin
               : nullptr;
  }
};

}  // namespace shardine::detail
