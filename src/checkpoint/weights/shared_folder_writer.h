#pragma once

#include "checkpoint/stages.h"
#include "checkpoint/weights/folder_writer.h"

namespace shardine::detail {

/// A `FolderWriter` of rank 0, into which all ranks may write. It is collective.
class SharedFolderWriter {
 public:
  SharedFolderWriter(const Group& group, const std::string& operation, const Path& folder,
                     const Patterns& superseded, const std::optional<Path>& beside);

  [[nodiscard]] const Path& path() const { return path_; }

  void commit(const Patterns& superseded);
  /// In place of `commit`. The other ranks hear of it, unless they know. It does not wait.
  void fail(std::string_view cause);

 private:
  Stages stages_;
  std::optional<FolderWriter> writer_;
  Path path_;
  uint64_t known_errors_;
};

}  // namespace shardine::detail
