#pragma once

// The C++ front end of checkpoints: each kind of `Stateful` as an item, and back.

#include "checkpoint/load.h"

#include <shardine/checkpoint.h>

namespace shardine::detail {

/// The group of the first sharded thing, unless one is chosen.
Group group_of_state(const State& state, const std::optional<Group>& chosen);

/// The same for a save. With nothing sharded, it is the launched ranks if all of them save there.
Group group_to_save(const State& state, const std::optional<Group>& chosen, const Path& path);

/// Collective: makes the shards of each model hold its weights.
void reshard_models(const State& state);

Item item_of(const NamedStateful& entry, bool is_load = false);

/// The entry must outlive it.
LoadTarget load_target_of(const NamedStateful& entry);

}  // namespace shardine::detail
