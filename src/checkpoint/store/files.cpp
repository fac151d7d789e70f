#include "checkpoint/store/files.h"

#include "device/memory.h"

#include <sys/mman.h>

#include <fcntl.h>
#include <sys/stat.h>

namespace shardine::detail {
namespace {

/// Repeats a call that a signal cut short.
auto despite_signals(const auto& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) {
    result = call();
  }
  return result;
}

Descriptor open_path(const Path& path, int flags, mode_t mode = 0) {
  return Descriptor(despite_signals([&] { return ::open(path.c_str(), flags | O_CLOEXEC, mode); }));
}

}  // namespace

SystemFault system_fault(const char* action, const Path& path) { return {action, path, errno}; }

bool is_unsupported(int error) {
  // gcsfuse says EMFILE of a folder with more files than it will rename.
  return error == EXDEV || error == ENOSYS || error == ENOTSUP || error == EPERM ||
         error == EINVAL || error == EBUSY || error == EMFILE;
}

File File::open(const Path& path) {
  std::optional<File> file = open_if_there(path);
  if (!file) {
    throw system_fault("open", path);
  }
  return std::move(*file);
}

std::optional<File> File::open_if_there(const Path& path) {
  Descriptor descriptor = open_path(path, O_RDONLY | O_NONBLOCK);  // a pipe would block
  if (!descriptor && (errno == ENOENT || errno == ENOTDIR)) {
    return std::nullopt;
  }
  struct stat status{};
  if (!descriptor || ::fstat(descriptor.get(), &status) != 0) {
    throw system_fault("open", path);
  }
  if (!S_ISREG(status.st_mode)) {
    throw Fault(path.string(), " is not a regular file");
  }
  return File(path, std::move(descriptor), status.st_size);
}

void File::read(int64_t offset, std::span<char> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = despite_signals(
        [&] { return ::pread(descriptor_.get(), bytes.data(), bytes.size(), offset); });
    if (count < 0) {
      throw system_fault("read", path_);
    }
    if (count == 0) {
      throw Fault(path_.string(), " is cut short");
    }
    bytes = bytes.subspan(count);
    offset += count;
  }
}

c10::Storage File::map() const {
  if (size_ == 0) {
    throw Fault(path_.string(), " is empty");
  }
  void* start =
      ::mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor(), 0);
  if (start == MAP_FAILED) {
    throw system_fault("map", path_);
  }
  const std::shared_ptr<void> owner(start, [size = size_](void* data) { ::munmap(data, size); });
  return storage_on(borrowed_memory(start, owner), size_);
}

NewFile::NewFile(Path path, const std::optional<Access>& access)
    : path_(std::move(path)),
      descriptor_(open_path(path_, O_WRONLY | O_CREAT | O_EXCL, access ? access->mode : 0666)) {
  if (!descriptor_) {
    throw system_fault("create", path_);
  }
  grant(path_, access);
}

void NewFile::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = despite_signals(
        [&] { return ::pwrite(descriptor_.get(), bytes.data(), bytes.size(), size_); });
    if (count <= 0) {
      throw system_fault("write", path_);
    }
    bytes.remove_prefix(count);
    size_ += count;
    bytes_held_back_ += count;
  }
  // The disk then works while the rest is copied, and pages that it has taken are used again, so a
  // save does not fill the page cache. Both are only hints: `finish` reports any error.
  if (bytes_held_back_ >= int64_t{16} << 20) {
    ::sync_file_range(descriptor_.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
    ::posix_fadvise(descriptor_.get(), 0, 0, POSIX_FADV_DONTNEED);
    bytes_held_back_ = 0;
  }
}

void NewFile::finish() {
  // The mount of a bucket uploads at the close.
  if (despite_signals([&] { return ::fsync(descriptor_.get()); }) != 0 ||
      (::close(descriptor_.release()) != 0 && errno != EINTR)) {
    throw system_fault("write", path_);
  }
}

bool is_folder(const Path& path) {
  if (is_url(path)) {
    return store_of(path).status(path).value_or(Store::Status()).is_folder;
  }
  std::error_code error;
  return std::filesystem::is_directory(path, error);
}

void grant(const Path& path, const std::optional<Access>& access) {
  if (access) {
    std::ignore = ::chown(path.c_str(), static_cast<uid_t>(-1), access->group);
    ::chmod(path.c_str(), access->mode);
  }
}

void sync_path(const Path& path) {
  const Descriptor descriptor = open_path(path.empty() ? "." : path, O_RDONLY | O_NONBLOCK);
  // Some file systems have no such call for a folder, and a folder need not let us read it.
  if (descriptor ? despite_signals([&] { return ::fsync(descriptor.get()); }) != 0 &&
                       errno != EINVAL && errno != ENOTSUP && errno != ENOSYS
                 : errno != EACCES && errno != ENOENT) {
    throw system_fault("write", path);
  }
}

}  // namespace shardine::detail
