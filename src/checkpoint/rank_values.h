#pragma once

#include "checkpoint/item.h"
#include "checkpoint/manifest.h"

namespace shardine::detail {

/// Which rank's saved value this rank of `group` gets for an item.
const Json& value_for_rank(const Item& item, const StoredItem& stored, const Manifest& manifest,
                           const Group& group);

}  // namespace shardine::detail
