#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

namespace shardine {

/// Which of weights, gradients and optimizer state are kept as shards. It does not change the
/// result.
enum class Strategy : uint8_t {
  kDdp,    ///< none
  kZero1,  ///< the state; gradients stay unsharded while gradient sync is off
  kZero2,  ///< the state and the gradients, which every backward reduces
  kFull,   ///< all three
};

/// "ddp", "zero1", "zero2" or "full". Throws `std::invalid_argument` for any other name.
[[nodiscard]] Strategy strategy_named(std::string_view name);
[[nodiscard]] std::string_view name_of(Strategy strategy);

/// Hybrid sharding: the first `shards` ranks hold one replica of the model, the next `shards`
/// another.
struct Mesh {
  int replicas;
  int shards;
};

/// The dtypes of a unit. Shards, their gradients and optimizer state keep the model's own.
struct MixedPrecisionPolicy {
  /// Of the unsharded floating-point weights, and so of forward and backward.
  std::optional<c10::ScalarType> param_dtype = {};
  /// In which gradients are reduced. Unset, it is the shard's.
  std::optional<c10::ScalarType> reduce_dtype = {};
  /// Of the floating-point tensors that the unit returns.
  std::optional<c10::ScalarType> output_dtype = {};
  /// Casts floating-point arguments to `param_dtype`: tensors, also in optionals, tuples and
  /// containers, and in types with a method `auto tensors() { return std::tie(...); }`. What the
  /// unit writes to them reaches the caller.
  bool cast_forward_inputs = true;
};

/// Keeps shards, gradients and optimizer state in host memory, where the step then runs.
struct CPUOffloadPolicy {
  /// Copies overlap compute only from pinned memory.
  bool pin_memory = true;
};

/// What becomes of a unit's unsharded weights between its forward and its backward: true frees
/// them, false keeps them, and a number reshards them over that many consecutive ranks, among which
/// the backward all-gathers. Unset, `kFull` frees all but the root's, and the other strategies keep
/// all.
using ReshardAfterForward = std::variant<std::monostate, bool, int>;

/// Every rank must pass the same, except for the device's index.
struct ShardOptions {
  Strategy strategy = Strategy::kFull;
  /// Unset, the model is sharded over all ranks.
  std::optional<Mesh> mesh = {};
  /// The root's weights always stay.
  ReshardAfterForward reshard_after_forward = {};
  /// Of the root, and of every unit that was not given its own.
  MixedPrecisionPolicy mp_policy = {};
  std::optional<CPUOffloadPolicy> offload_policy = {};
  /// Where the model computes. The module may be there already, or on the CPU. Without an index,
  /// it is the current device of that type. If no rank has chosen one, each first makes the device
  /// of its local rank current.
  c10::Device device = c10::kCPU;
  /// The dimension on which a parameter is sharded, from its name and shape. A negative one counts
  /// from the end. Unset, it is 0. The model computes with contiguous weights either way.
  std::function<int64_t(const std::string& name, c10::IntArrayRef shape)> shard_dim = {};
  /// Activation checkpointing: each unit below the root keeps only a copy of its arguments, and
  /// runs again in the backward, with the random state, autocast and buffers that it had. It must
  /// not write to the tensors among its arguments, and its other side effects happen twice.
  bool recompute = false;
};

}  // namespace shardine
