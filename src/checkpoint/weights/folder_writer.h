#pragma once

#include "checkpoint/store/tidy.h"

namespace shardine::detail {

/// `fnmatch` patterns of the relative paths of files.
using Patterns = std::vector<std::string>;

/// Writes files that other libraries read by fixed names, so that they appear in a folder all at
/// once, or not at all. The folder's other files stay.
class FolderWriter {
 public:
  /// `superseded` names the files of an earlier write of this kind. Where the file system has no
  /// rename, a folder that has any is refused. A new folder is prepared in `beside`, or else in its
  /// parent.
  FolderWriter(const Path& folder, Patterns superseded, const std::optional<Path>& beside = {});
  FolderWriter(const FolderWriter&) = delete;
  FolderWriter& operator=(const FolderWriter&) = delete;
  ~FolderWriter();

  /// Where to write: a hidden folder, or where there is no rename the folder itself.
  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] const Path& folder() const { return folder_; }

  /// Superseded files that were not written again go at the same instant.
  void commit(const Patterns& superseded);

 private:
  /// For the sake of the destructor, if the public constructor throws.
  FolderWriter(Patterns superseded, Path folder);
  /// False if the file system cannot rename a file.
  bool stage_inside();
  void write_in_place();
  void move_inside();
  void switch_files(const Patterns& superseded);

  Path folder_;
  Store& store_ = store_of(folder_);
  Patterns superseded_;
  Claim claim_ = Claim::after("");
  Path hidden_;
  Path path_;
  FileTime now_ = surely_past();  ///< as `tidy` takes it
  bool is_committed_ = false;
};

/// Finishes what killed writes were changing in a folder, if this process may.
void finish_killed_writes(const Path& folder);

}  // namespace shardine::detail
