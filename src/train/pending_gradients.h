#pragma once

// A manual step may leave gradients for a later batch to add to. They belong to the run, so its
// checkpoints keep them.

#include <shardine/checkpoint.h>

namespace shardine::detail {

/// Adds an entry for each gradient that a parameter of these optimizers has now.
void add_pending_gradients(State& state, const std::vector<optim::Optimizer*>& optimizers);

/// Collective: gives the parameters the gradients that the checkpoint has.
void load_pending_gradients(const std::filesystem::path& checkpoint,
                            const std::vector<optim::Optimizer*>& optimizers, const Group& group);

}  // namespace shardine::detail
