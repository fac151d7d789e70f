#pragma once

// The checkpoints in the folder of a fit, and what it keeps of earlier runs.

#include "checkpoint/store/files.h"

#include <shardine/sharded.h>

#include <string>
#include <tuple>

namespace shardine::detail {

Path best_path(const Path& folder);
Path step_path(const Path& folder, int64_t step);

struct EarlierRun {
  std::string latest;  ///< the path of its newest checkpoint, or empty
  bool has_best = false;

  static auto fields(auto& self) { return std::tie(self.latest, self.has_best); }
};

/// Collective: what rank 0 finds in the folder.
EarlierRun find_earlier_run(const Path& folder, const Group& group);

/// Makes the first of earlier-1, earlier-2 and so on that the folder does not have.
Path new_earlier_folder(const Path& folder);
/// Moves a file or a checkpoint, if it exists. Where there is no rename, it is copied and then
/// removed.
void move_into(const Path& folder, const Path& path);

/// Collective: throws unless the trained weights are finite. A finite loss can have a gradient that
/// is not, and such weights must not replace good ones.
void check_finite_weights(const ShardedModel& model, int64_t step);

}  // namespace shardine::detail
