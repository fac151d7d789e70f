#pragma once

#include "frontend/exported/graph.h"

namespace shardine::detail {

/// A graph has only the branches that its model took in the mode of the export. This finds, from
/// the operators' schemas, what eval mode changes in each node, and which mode the export had.
void note_modes(Graph& graph);

}  // namespace shardine::detail
