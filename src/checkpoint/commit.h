#pragma once

// Note [Committing]
// A save writes into a staging folder of its own inside the checkpoint's, so it overwrites nothing.
// After the manifest it adds an empty file, the mark, and that commits it: the newest marked save
// is the checkpoint. This takes no rename and no lock. A removal is committed likewise, as a save
// of nothing.
//
// The rest is tidying (tidy.h), which may stop at any point or never happen.
//
// Other programs take a folder that exists for a finished checkpoint. So where the store can rename
// a folder, the first save to a path stages beside it, and is committed by that rename.

#include "checkpoint/contents.h"

namespace shardine::detail {

/// It may be damaged.
bool has_checkpoint(const Path& folder);

/// The folder in which a save writes. If it is not committed, it is removed.
class Staging {
 public:
  /// Throws unless `target` is free, an empty folder or a checkpoint. It must be `resolved`.
  Staging(Store& store, const Path& target);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  [[nodiscard]] const Path& folder() const { return folder_; }
  [[nodiscard]] const WriteId& id() const { return claim_.id(); }
  /// That of the files which it replaces.
  [[nodiscard]] const std::optional<Access>& access() const { return access_; }

  /// The shard files must be finished.
  void commit(std::string_view manifest);

 private:
  Staging(Store& store, Path target, const Contents& contents);
  void stage_inside(const Contents& contents);
  /// False if it is now inside the target, and not yet committed.
  bool commit_by_rename();
  void commit_by_mark();
  void clean_up() noexcept;

  Store& store_;
  Path target_;
  Claim claim_;
  Path folder_;
  std::optional<Access> access_;
  FileTime now_;  ///< as `tidy` takes it
  bool is_committed_ = false;
};

/// Removes the checkpoint of that id, unless it has been replaced. Other files stay in its folder.
void remove_checkpoint(Store& store, const Path& folder, const WriteId& id);
/// Whichever is there, if any, and what killed saves have left in its folder.
void remove_checkpoint(const Path& folder);

}  // namespace shardine::detail
