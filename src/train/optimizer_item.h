#pragma once

#include "checkpoint/load.h"

#include <shardine/optim/schedule.h>

namespace shardine::detail {

/// Loading in two halves, so that nothing changes until all of a checkpoint is known to fit.
struct StateAccess {
  /// The optimizer keeps those tensors that lie as it needs them.
  static std::function<void()> prepare(optim::Optimizer& optimizer, const optim::StateDict& dict) {
    return optimizer.prepare_load(dict, /*keeps_tensors=*/true);
  }
  static std::function<void()> prepare(optim::Schedule& schedule,
                                       const optim::Schedule::StateDict& dict) {
    schedule.check_fit(dict);
    return [&schedule, dict] { schedule.load_state_dict(dict); };
  }
};

/// Fills in the item, with options as Python's optimizers have them.
void describe_optimizer(const optim::Optimizer& optimizer, Item& item);

std::function<void()> prepare_optimizer(optim::Optimizer& optimizer, const Loaded& loaded);

}  // namespace shardine::detail
