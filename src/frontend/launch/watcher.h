#pragma once

#include <chrono>

namespace shardine::detail {

/// Starts this program anew for each rank, waits for all of them, and returns the job's status.
///
/// It executes rather than only forks: under libgomp, a child forked after a parallel region hangs
/// in its next one.
int start_and_watch(int ranks, std::chrono::milliseconds timeout);

}  // namespace shardine::detail
