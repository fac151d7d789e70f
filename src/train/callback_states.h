#pragma once

// The callbacks' part of a checkpoint: "callback.<position>.<name>" for each entry of a state, and
// the class under "trainer.callback.<position>.class".

#include "checkpoint/format/manifest.h"

#include <shardine/train/callbacks.h>

namespace shardine::detail {

using Callbacks = std::vector<std::shared_ptr<Callback>>;

void add_callback_states(State& state, const Callbacks& callbacks);

/// Adds the entries of those callbacks that the checkpoint has, wherever they stood in its run.
/// Returns a sentence for each that starts anew, and for each saved state that none takes.
std::vector<std::string> add_saved_callback_states(State& state, const Callbacks& callbacks,
                                                   const Manifest& manifest);

}  // namespace shardine::detail
