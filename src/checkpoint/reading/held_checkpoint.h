#pragma once

// Between `latest_checkpoint` and the load of what it found, another job's `keep` may remove that
// checkpoint. So a process keeps that checkpoint's files open until its next load or save. It does
// so for at most a minute, because an open file's disk space is not freed.

#include "checkpoint/reading/source.h"

namespace shardine::detail {

struct Latest {
  Path path;
  int64_t saved_at;
};

/// What `latest_in` finds. Remote files cannot be held.
std::optional<Latest> find_and_hold_latest(const Path& folder);

/// Lets go of the held checkpoint, and returns it if it is of that path.
std::optional<Source> take_held_checkpoint(const Path& path = {});

}  // namespace shardine::detail
