#pragma once

#include "optim/rule_table.h"
#include "optim/update.h"

#include <span>

namespace shardine::detail {

/// Runs the updates with ATen's operations, on any device. Neighbours that are alike go together.
void run_foreach(const RuleRow& rule, std::span<const Update> updates);

/// Runs one update with plain operations. In grad mode, autograd records them.
void run_alone(const RuleRow& rule, const Update& update);

}  // namespace shardine::detail
