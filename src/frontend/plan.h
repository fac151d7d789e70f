#pragma once

// A model of what the engine holds and sends, for `shardine plan`. It takes all units to be of one
// size, and their activations to be those of a transformer block.

#include <cstdint>
#include <string>
#include <vector>

namespace shardine::detail {

struct PlannedJob {
  double parameters;
  int64_t units;
  int64_t tensors;
  int64_t hosts;
  int64_t ranks;     ///< in all
  double bandwidth;  ///< of a host's link, in bytes per second each way
  int param_bytes;   ///< of an element of an unsharded parameter
  int reduce_bytes;  ///< of an element of a gradient while it is reduced
  int64_t states;    ///< the optimizer's tensors per parameter
  bool shares_memory;
  bool is_native;      ///< see Note [Native and ordered]
  int weight_bytes;    ///< of an element of a shard, and of its gradient
  double state_bytes;  ///< of an element of one state tensor
  bool steps_in_backward;
  int64_t tokens;      ///< of a rank's forward; with 0, activations are left out
  int64_t width;       ///< 0 takes that of a block of a unit's size
  int64_t vocabulary;  ///< 0 leaves out the logits
  bool recomputes;
};

/// Memory is per rank, and traffic per step.
struct Estimate {
  std::string strategy;
  double shard_bytes;   ///< weights, gradients and optimizer state
  double buffer_bytes;  ///< unsharded parameters, and gradients that are being reduced
  double activation_bytes;
  double sent_bytes;  ///< by a rank
  double link_bytes;  ///< that leave a host
  double link_seconds;
  double messages;  ///< that a rank sends; a native collective counts as one
};

/// For each strategy, and for hybrid with a replica on each host where that differs from them.
/// Throws `std::invalid_argument` for a job that cannot be.
std::vector<Estimate> estimate(const PlannedJob& job);

}  // namespace shardine::detail
