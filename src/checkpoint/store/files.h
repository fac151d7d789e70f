#pragma once

// Files on this host's mounts. Each operation throws a `Fault` that names its file.

#include "base/descriptor.h"
#include "checkpoint/store/store.h"

#include <c10/core/Storage.h>

namespace shardine::detail {

/// A regular file, to read.
class File final : public Store::Reader {
 public:
  static File open(const Path& path);
  static std::optional<File> open_if_there(const Path& path);

  [[nodiscard]] const Path& path() const override { return path_; }
  [[nodiscard]] int64_t size() const override { return size_; }
  [[nodiscard]] int descriptor() const { return descriptor_.get(); }

  void read(int64_t offset, std::span<char> bytes) const override;
  using Reader::read;

  /// All its bytes. The mapping is private, so a write neither crashes nor reaches the file.
  [[nodiscard]] c10::Storage map() const;

 private:
  File(Path path, Descriptor descriptor, int64_t size)
      : path_(std::move(path)), descriptor_(std::move(descriptor)), size_(size) {}

  Path path_;
  Descriptor descriptor_;
  int64_t size_;
};

/// A file that did not exist, to write.
class NewFile final : public Store::Writer {
 public:
  NewFile(Path path, const std::optional<Access>& access);

  void append(std::string_view bytes) override;
  void finish() override;

 private:
  Path path_;
  Descriptor descriptor_;
  int64_t size_ = 0;
  int64_t bytes_held_back_ = 0;
};

/// The fault of the system call that just failed.
SystemFault system_fault(const char* action, const Path& path);
/// Whether an `errno` of a rename or a link says that the file system cannot do that.
bool is_unsupported(int error);

/// For work that is not collective: turns its `Fault` into an `Error`.
auto as_error(const char* operation, const auto& work) {
  try {
    return work();
  } catch (const Fault& fault) {
    throw Error(error_text(operation, fault.what(), "."));
  }
}

inline std::string read_text(const Path& path, int64_t longest) {
  return store_of(path).open_existing(path)->read_all(longest);
}
/// False only if the path is known not to exist. A link to nothing exists.
inline bool path_exists(const Path& path) { return store_of(path).status(path).has_value(); }
bool is_folder(const Path& path);

/// Sets the mode and the group, as far as this user and the file system can.
void grant(const Path& path, const std::optional<Access>& access);
/// Makes a file durable, or the names in a folder.
void sync_path(const Path& path);

}  // namespace shardine::detail
