#pragma once

// Note [Tidying]
// After a commit, what is older goes. Then, where the store can rename a file, the current save
// moves up from its staging folder, so that torch's safetensors reader finds it. Shard files keep
// their names, and readers look in both places.
//
// Any number of jobs may tidy one folder at once. Only the manifest has a name that they share, and
// it moves only from or into a staging folder. A job first removes all older staging folders, so
// once it has, no older manifest can arrive and none can be taken away.

#include "checkpoint/contents.h"

namespace shardine::detail {

/// `now` is the time by the store's clock. Without it, only this host's leftovers are removed.
void tidy(Store& store, const Path& folder, std::optional<FileTime> now);

/// Whether the writer of that id has ended, or has not touched `path` for an hour.
bool is_abandoned(Store& store, const Path& path, const WriteId& id, std::optional<FileTime> now);

}  // namespace shardine::detail
