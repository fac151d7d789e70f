#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace shardine::detail {

/// How many of torch's threads are worth waking for a pass over `elements`.
int threads_for(int64_t elements);

/// Runs `task(0)` to `task(tasks - 1)` on torch's intra-op threads.
void run_on_threads(int tasks, c10::function_ref<void(int)> task);

}  // namespace shardine::detail
