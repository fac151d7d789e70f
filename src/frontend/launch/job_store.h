#pragma once

#include "frontend/launch/job.h"

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>

namespace shardine::detail {

/// Collective: the store through which the ranks of a job find each other, with no key of an
/// earlier run in sight. For a job on one host it listens on loopback alone.
c10::intrusive_ptr<c10d::Store> open_store(const Job& job, std::chrono::milliseconds timeout);

}  // namespace shardine::detail
