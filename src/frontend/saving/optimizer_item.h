#pragma once

#include "checkpoint/load.h"
#include "frontend/saving/state_access.h"

namespace shardine::detail {

/// Fills in the item, with options as Python's optimizers have them.
void describe_optimizer(const optim::Optimizer& optimizer, Item& item, bool is_load);

std::function<void()> prepare_optimizer(optim::Optimizer& optimizer, const Loaded& loaded);

}  // namespace shardine::detail
