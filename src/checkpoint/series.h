#pragma once

// Several checkpoints in one folder. A series is those whose names differ only in their last
// number, such as step-100 and step-200.

#include "checkpoint/files.h"

namespace shardine::detail {

/// Throws `std::invalid_argument` unless that many of this path's series can be kept.
void check_keep(const Path& path, int64_t keep);

/// After `target` has been saved: leaves it and the newest `keep - 1` others of its series. One
/// that is damaged, or of a newer format, neither counts nor is removed.
void keep_last(const Path& target, int64_t keep);

/// The path itself if it is a checkpoint, else the newest one in that folder. It warns of any whose
/// manifest or headers are damaged, and throws if all are.
std::optional<Path> latest_in(const Path& folder);

}  // namespace shardine::detail
