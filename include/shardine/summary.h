#pragma once

#include <cstdint>
#include <iosfwd>

namespace shardine {

/// Where this rank's time, traffic and memory have gone, over all its models and optimizers.
/// Subtract an earlier summary for what happened since. Times are the host's: on an accelerator
/// they cover the queueing of work, and a profiler shows the rest.
struct Summary {
  /// Outermost forwards, backwards and optimizer steps.
  int64_t forwards = 0;
  int64_t backwards = 0;
  int64_t steps = 0;
  /// Python only: how often weights were gathered for a use outside their unit's forward.
  int64_t gathers_on_demand = 0;

  /// Opening and closing forwards and backwards: the checks of shards, edits and other ranks.
  double check_seconds = 0;
  /// All-gathering weights.
  double gather_seconds = 0;
  /// Reduce-scattering and all-reducing gradients.
  double reduce_seconds = 0;
  /// In Shardine's optimizers.
  double step_seconds = 0;
  /// Waiting for other ranks. No other time includes this.
  double wait_seconds = 0;

  /// To and from other ranks. Weights that ranks share in memory do not travel.
  int64_t bytes_sent = 0;
  int64_t bytes_received = 0;

  /// In use now, so a difference keeps the later value. A page that ranks share counts in part, so
  /// that their figures add up.
  int64_t host_bytes = 0;
  /// Likewise, as torch's allocator for the accelerator counts it; 0 if it keeps no count.
  int64_t device_bytes = 0;

  /// Whether passes have compared all shared weights to find edits, because the kernel's page map
  /// could not be read. That makes the checks slow. A difference keeps the later value.
  bool lacks_page_map = false;
};

/// Since the process began. It is not collective, and takes a few milliseconds per GB in use.
[[nodiscard]] Summary summary();

[[nodiscard]] Summary operator-(Summary later, const Summary& earlier);
/// A small table.
std::ostream& operator<<(std::ostream& out, const Summary& summary);

}  // namespace shardine
