#pragma once

#include <shardine/sharded.h>

#include <functional>
#include <optional>
#include <ostream>
#include <string>

namespace shardine {

struct CompareOptions {
  /// Of the run that is checked. The other has the same, under the strategy `kDdp`.
  ShardOptions shard = {};
  uint64_t seed = 0;
};

/// How two runs compare. It is the same on all ranks.
struct Parity {
  struct Cost {
    /// The median, without the first step if there are more.
    double seconds_per_step = 0;
    /// The rise in the host memory of all ranks together.
    double peak_bytes = 0;
  };

  /// Whether all parameters had the same bits after every step.
  bool equal = true;
  /// Where they first did not. Steps count from 1, and 0 is before any.
  std::optional<int64_t> first_step = {};
  std::string first_parameter = {};
  /// The largest between two weights at the end.
  double max_difference = 0;
  Cost ddp = {};
  Cost sharded = {};
};

std::ostream& operator<<(std::ostream& out, const Parity& parity);

namespace detail {

/// Told the model when it is built and after each step.
using Observer = std::function<void(const ShardedModel&)>;

Parity compare_runs(const Group& world, const CompareOptions& options,
                    const std::function<void(const ShardOptions&, const Observer&)>& run);

}  // namespace detail

/// Collective: trains a model twice from one seed, under `kDdp` and under the options' strategy.
///
/// `build()` makes the module. `train(model, after_step)` makes its optimizers and trains, and
/// calls `after_step()` after each step. Each rank's random numbers differ once the model is built.
template <typename Build, typename Train>
Parity compare(const Group& world, const Build& build, const Train& train,
               const CompareOptions& options = {}) {
  return detail::compare_runs(world, options,
                              [&](const ShardOptions& own, const detail::Observer& observe) {
                                const auto model = shard(build(), world, own);
                                observe(model);
                                train(model, std::function<void()>([&] { observe(model); }));
                              });
}

}  // namespace shardine
