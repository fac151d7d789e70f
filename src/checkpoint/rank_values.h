#pragma once

#include "checkpoint/format/manifest.h"
#include "checkpoint/item.h"

namespace shardine::detail {

/// Which rank's saved value this rank of `group` gets for an item. Throws a `Fault` at another
/// world size if the item is an object whose random generators differed between the ranks.
const Json& value_for_rank(const Item& item, const StoredItem& stored, const Manifest& manifest,
                           const Group& group);

/// Throws a `Fault` if a sharded tensor was saved in copies that differ, and `key` is not the copy
/// of the ranks that hold `target`. See Note [Copies].
void check_own_copy(const std::string& key, const Shard& target, const Manifest& manifest,
                    const Group& group);

}  // namespace shardine::detail
