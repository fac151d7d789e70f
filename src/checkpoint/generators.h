#pragma once

// torch's random state: the CPU's generator, and that of the accelerator which this rank uses.

#include "checkpoint/format/manifest.h"
#include "checkpoint/load.h"

namespace shardine::detail {

/// The item that holds the random state, for a save or a load of `items`.
Item generators_item(const std::vector<Item>& items);

/// Throws if `restore_generators` would, and changes nothing.
void check_generators(const std::vector<Item>& items, const Loaded& loaded);
void restore_generators(const std::vector<Item>& items, const Loaded& loaded);

/// The list of those parts of a stored value that are the state of a generator: torch's for the
/// CPU or a GPU, NumPy's or Python's.
Json generator_states_in(const Json& value, const Manifest& manifest);

}  // namespace shardine::detail
