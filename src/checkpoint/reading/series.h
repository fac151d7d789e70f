#pragma once

// Several checkpoints in one folder, to which other jobs may be saving. See Note [Series] in
// series_name.h.

#include "checkpoint/reading/source.h"

namespace shardine::detail {

/// In microseconds since 1970: now, but later than the checkpoint before `target` in its series,
/// which a host with another clock may have saved.
int64_t time_of_saving(Store& store, const Path& target);

/// After `target` has been saved at that time: removes older checkpoints of its series, until
/// the newest `keep` are left. One that is damaged, or of a newer format, is neither counted nor
/// removed.
void keep_last(Store& store, const Path& target, int64_t saved_at, int64_t keep);

/// Opens the path itself if it is a checkpoint, else the newest one in that folder. It warns of any
/// whose manifest or headers are damaged, and throws if all are.
std::optional<Source> latest_in(Store& store, const Path& path);

}  // namespace shardine::detail
