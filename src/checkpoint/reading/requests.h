#pragma once

#include "base/range.h"
#include "checkpoint/store/store.h"

#include <c10/util/FunctionRef.h>

#include <span>

namespace shardine::detail {

/// Reads sorted ranges of a remote file with few requests, several at a time. `visit` runs on any
/// thread, and gets the index of a range with a reader that has its bytes in memory.
void read_in_requests(const Store::Reader& file, std::span<const Range> ranges,
                      c10::function_ref<void(const Store::Reader&, size_t)> visit);

}  // namespace shardine::detail
