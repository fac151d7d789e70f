#pragma once

// Note [Committing]
// A save writes into a staging folder of its own inside the checkpoint's folder, so it overwrites
// nothing. After the manifest it adds an empty file, the mark, which commits it: the newest marked
// save is the checkpoint. This needs no rename and no lock. A removal is committed in the same way,
// as a save of nothing.
//
// Everything after the mark is tidying (tidy.h), which may stop at any point or never happen.
//
// Other programs assume that a folder which exists is a finished checkpoint. So if the store can
// rename a folder, the first save to a path is staged beside that path, and a rename commits it.

#include "checkpoint/store/contents.h"

namespace shardine::detail {

/// Whether the folder holds a checkpoint, even a damaged one.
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
  /// The mode and the group of the files that it replaces.
  [[nodiscard]] const std::optional<Access>& access() const { return access_; }

  /// The shard files must be finished.
  void commit(std::string_view manifest);

 private:
  Staging(Store& store, Path target, const Contents& contents);
  void stage_inside(const Contents& contents);
  /// False if the rename failed. The files have then moved into the target, and need the mark.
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
/// Removes whichever checkpoint is in the folder, and what killed saves have left there.
void remove_checkpoint(const Path& folder);

}  // namespace shardine::detail
