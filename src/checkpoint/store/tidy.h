#pragma once

// Note [Tidying]
// After a commit, older saves are removed. Then, if the store can rename a file, the files of the
// current save move up out of its staging folder, so that torch's safetensors reader finds them.
// Shard files keep their names, and our readers look in both folders.
//
// Any number of jobs may tidy one folder at once. The manifest is the only file whose name all
// saves share, and it moves only out of or into a staging folder. A job first empties all older
// staging folders, and removes their marks last. After that, no other job can move an older
// manifest up, or move the current one away.

#include "checkpoint/store/contents.h"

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
