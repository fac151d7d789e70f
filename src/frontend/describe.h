#pragma once

#include "engine/unit.h"

#include <string>

namespace shardine::detail {

/// A table of the units below `root`, and of the weights that each rank holds.
std::string describe_units(const std::shared_ptr<Unit>& root);

}  // namespace shardine::detail
