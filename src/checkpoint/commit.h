#pragma once

// Note [Committing]
// A checkpoint is written into a hidden folder beside its target, and synced. Then one rename puts
// it in place: over nothing, or with RENAME_EXCHANGE over the old one. Where the file system
// refuses that, the old one first becomes `<target>.previous`, which readers fall back to. So at
// every moment a reader finds one whole checkpoint.
//
// A checkpoint is hidden before it is removed, so that no half of one is ever found, and only the
// files that a save writes are ever removed. Others move on to the checkpoint that replaces it.

#include "checkpoint/files.h"

namespace shardine::detail {

bool is_checkpoint(const Path& folder);

/// The folder that holds the checkpoint of that path, if there is one.
std::optional<Path> find_checkpoint(const Path& path);

/// The hidden folder of a save. If it is not committed, it is removed.
class Staging {
 public:
  /// Throws unless `target` is free, an empty folder or a checkpoint. It must be `resolved`.
  explicit Staging(Path target);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  [[nodiscard]] const Path& folder() const { return folder_; }
  /// Its files must be synced.
  void commit();

 private:
  void replace_by_two_renames();

  Path target_;
  Path folder_;
  Descriptor lock_;  ///< tells other saves that this one is alive
  bool follows_killed_save_ = false;
  bool holds_last_checkpoint_ = false;
};

/// Removes a checkpoint. Other files stay in its folder.
void remove_checkpoint(const Path& folder);

/// A new hidden name beside a path; and the reverse, if a name is such a one.
Path hidden_name_for(const Path& target);
std::optional<std::string> target_of_hidden(const std::string& name);

/// Removes what killed saves of that checkpoint left beside it, and says if there was any. It never
/// throws a `Fault`.
bool remove_leftovers(const Path& target);

}  // namespace shardine::detail
