#pragma once

// How logs are written, so that a kill leaves them usable. All of it throws `Fault`s.

#include "checkpoint/store/files.h"

namespace shardine::detail {

/// A file that only grows.
class LogFile {
 public:
  /// Makes it if it does not exist.
  explicit LogFile(Path path);

  void append(std::string_view bytes);
  void sync() const;
  /// Whether another program has changed or replaced it since it was opened.
  [[nodiscard]] bool is_changed() const;

 private:
  Path path_;
  Descriptor descriptor_;
  int64_t size_;
};

/// Empty if there is no such file.
std::string text_of_log(const Path& path);
void truncate_log(const Path& path, int64_t size);

/// Writes a hidden file and renames it. Where there is no rename, it copies the hidden file, and a
/// kill can leave the first part of the new text until `finish_replacing` adds the rest.
void replace_log(const Path& path, std::string_view text);
void finish_replacing(const Path& path);

}  // namespace shardine::detail
