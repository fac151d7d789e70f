#pragma once

#include "comm/communicator.h"
#include "engine/exchange.h"
#include "engine/parameter.h"

namespace shardine::detail {

/// The meeting that opens a forward.
///
/// A cast, `to_empty`, a load with `assign` or a copy gives a shard other memory, and may do so on
/// some ranks only. All ranks place such a parameter anew, as they do one that is new or a scalar
/// whose replicas differ. Returns the new ones, which now have an id. Throws on all ranks if their
/// parameters differ.
Parameters meet_and_adopt(Communicator& communicator, Exchange& exchange, const Site& site,
                          const Parameters& parameters);

}  // namespace shardine::detail
