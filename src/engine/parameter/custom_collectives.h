#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace shardine::detail {

/// A user's replacements for the collectives of one unit, as FSDP2 takes them. Any may be empty.
/// Each is called on the stream that the collective belongs on, and must leave its result there.
struct CustomCollectives {
  using Allocate = std::function<at::Tensor(int64_t numel, at::ScalarType, at::Device)>;
  using Transfer = std::function<void(at::Tensor output, at::Tensor input)>;
  using InPlace = std::function<void(at::Tensor)>;

  Allocate allocate_for_all_gather;
  Transfer all_gather;
  Allocate allocate_for_reduce_scatter;
  /// These two sum.
  Transfer reduce_scatter;
  InPlace all_reduce;
  /// Sees the unit's reduced gradients, as one flat shard, and may change them.
  InPlace after_reduction;
};

}  // namespace shardine::detail
