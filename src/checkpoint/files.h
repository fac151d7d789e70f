#pragma once

// Every operation on files. Each throws a `Fault` that names its file.

#include "checkpoint/json.h"
#include "comm/posix.h"

#include <filesystem>
#include <span>

namespace shardine::detail {

using Path = std::filesystem::path;

class File {
 public:
  /// A regular file, to read.
  static File open(const Path& path);
  /// A new file, to write.
  static File create(const Path& path);

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] int descriptor() const { return descriptor_.get(); }
  /// When it was opened.
  [[nodiscard]] int64_t size() const { return size_; }

  void read(int64_t offset, std::span<char> bytes) const;
  [[nodiscard]] std::string read(int64_t offset, int64_t count) const;
  void write(int64_t offset, std::string_view bytes);
  /// Returns once all that was written is on the disk.
  void sync() const;

 private:
  File(Path path, Descriptor descriptor, int64_t size)
      : path_(std::move(path)), descriptor_(std::move(descriptor)), size_(size) {}

  Path path_;
  Descriptor descriptor_;
  int64_t size_;
  int64_t bytes_held_back_ = 0;
};

/// The fault of the system call that just failed.
Fault system_fault(const char* action, const Path& path);

/// Runs `work`, and puts the path before the text of its `Fault`.
auto about(const Path& path, const auto& work) {
  try {
    return work();
  } catch (const Fault& fault) {
    throw Fault(path.string(), ": ", fault.what());
  }
}

/// For work that is not collective: turns its `Fault` into an `Error`.
auto as_error(const char* operation, const auto& work) {
  try {
    return work();
  } catch (const Fault& fault) {
    throw Error(error_text(operation, fault.what(), "."));
  }
}

std::string read_text(const Path& path, int64_t longest);
/// A new file, synced.
void write_text(const Path& path, std::string_view text);

/// False only if the path is known not to exist. A link to nothing exists.
bool path_exists(const Path& path);
bool is_folder(const Path& path);
/// Sorted.
std::vector<std::string> names_in(const Path& folder);
/// With its parents, durably. It may exist.
void make_folders(const Path& folder);
void sync_folder(const Path& folder);
void rename_path(const Path& from, const Path& to);
/// It may be gone already.
void remove_file(const Path& path);

/// Absolute, with links resolved and no slash at its end.
Path resolved(const Path& path);

std::string random_token();

}  // namespace shardine::detail
