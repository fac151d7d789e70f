#pragma once

// What `fit`, `validate` and `predict` have in common.

#include "comm/communicator.h"
#include "train/stepper.h"

namespace shardine::detail {

/// Collective: runs `work` with the model on its device and in that mode, and then tears down. If
/// it throws on one rank, it does on all.
void run_session(const Setting& setting, const std::vector<optim::Optimizer*>& optimizers,
                 bool is_training, c10::function_ref<void()> work);

/// Collective: throws unless all ranks have the same lines. `what` is such as "the loaders".
void require_alike(Communicator& communicator, const char* what, const std::string& lines);

/// Collective: one pass in evaluation mode, which leaves the random state as it was. It gives
/// nothing if `is_cut_short`, which it asks before each batch.
std::optional<Metrics> run_validation(const Setting& setting, Feed& feed, Stepper& stepper,
                                      c10::function_ref<bool()> is_cut_short);

}  // namespace shardine::detail
