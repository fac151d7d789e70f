#pragma once

#include <c10/core/Storage.h>

namespace shardine::detail {

/// A forked child gets a snapshot of all memory but what ranks share. There it would read weights
/// while they change, and write its parent's. So in a child, any use of this storage throws.
void lock_in_forked_children(const c10::Storage& storage);

}  // namespace shardine::detail
