#pragma once

// Note [One job in a folder]
// Two jobs in one folder would prune each other's checkpoints and trim each other's rows. So rank 0
// locks a file there, and a second job is refused before it changes anything. Some mounts keep
// their locks to one host, or have none. For those, every job starts an events file with a name of
// its own, and one that sees a new such file stops before its next save.

#include "checkpoint/store/files.h"

namespace shardine::detail {

/// Rank 0's hold on the folder of a fit. It throws `Fault`s.
class FolderClaim {
 public:
  /// Makes the folder, which must be `resolved`.
  explicit FolderClaim(Path folder);

  [[nodiscard]] const Path& folder() const { return folder_; }
  /// The events file that this job is to write, and those that were there before it.
  [[nodiscard]] const Path& events_path() const { return events_path_; }
  [[nodiscard]] const std::vector<Path>& earlier_events() const { return earlier_events_; }

  /// Throws if another job has started in the folder since.
  void check() const;

 private:
  void lock();
  [[nodiscard]] std::vector<Path> events_files() const;

  Path folder_;
  Descriptor lock_;
  Path events_path_;
  std::vector<Path> earlier_events_;
};

}  // namespace shardine::detail
