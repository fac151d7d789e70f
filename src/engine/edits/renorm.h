#pragma once

#include "comm/communicator.h"
#include "engine/parameter/registry.h"

namespace shardine::detail {

/// Collective. An embedding with `max_norm` shrinks the rows that it looks up, and ranks look up
/// different ones. Gives the shards what any rank has shrunk in its unsharded weight, as one
/// forward of all their batches would, and takes those embeddings out of `edited`. Returns all
/// whose shards were written.
ParameterList merge_renormed_rows(Communicator& communicator, const Site& site,
                                  const Registry& registry, ParameterList& edited);

}  // namespace shardine::detail
