#pragma once

// Note [Tidying]
// After a commit, what is older goes. Then, where the store can rename a file, the current save
// moves up from its staging folder, so that torch's safetensors reader finds it. Shard files keep
// their names, and readers look in both places.
//
// Any number of jobs may tidy one folder at once. Only the manifest has a name that they share, and
// it moves only from or into a staging folder. A job first empties all older staging folders, and
// takes their marks last. Once it has, no older manifest can arrive and none can be taken away.

#include "checkpoint/contents.h"

namespace shardine::detail {

/// A write that has changed nothing for this long counts as killed.
inline constexpr std::chrono::hours kLongestSilence{1};

/// A time that has passed by the store's clock too, even if one of them is in the wrong time zone.
FileTime surely_past();

/// `now` is the time by the store's clock, or an earlier one.
void tidy(Store& store, const Path& folder, FileTime now);

/// Whether the writer of that id has ended, or has not touched `path` for `kLongestSilence`.
bool is_abandoned(Store& store, const Path& path, const WriteId& id, FileTime now);

}  // namespace shardine::detail
