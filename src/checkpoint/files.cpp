#include "checkpoint/files.h"

#include "checkpoint/crc.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <random>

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

Descriptor open_path(const Path& path, int flags, const char* action) {
  Descriptor descriptor(
      despite_signals([&] { return ::open(path.c_str(), flags | O_CLOEXEC, 0666); }));
  if (!descriptor) {
    throw system_fault(action, path);
  }
  return descriptor;
}

}  // namespace

Fault system_fault(const char* action, const Path& path) {
  const std::string reason = std::generic_category().message(errno);
  return Fault("could not ", action, " ", path.string(), ": ", reason);
}

File File::open(const Path& path) {
  Descriptor descriptor = open_path(path, O_RDONLY | O_NONBLOCK, "open");  // a pipe would block
  struct stat status{};
  if (::fstat(descriptor.get(), &status) != 0) {
    throw system_fault("open", path);
  }
  if (!S_ISREG(status.st_mode)) {
    throw Fault(path.string(), " is not a regular file");
  }
  return {path, std::move(descriptor), status.st_size};
}

File File::create(const Path& path) {
  return {path, open_path(path, O_WRONLY | O_CREAT | O_EXCL, "create"), 0};
}

void File::read(int64_t offset, std::span<char> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = despite_signals(
        [&] { return ::pread(descriptor_.get(), bytes.data(), bytes.size(), offset); });
    if (count <= 0) {
      throw count < 0 ? system_fault("read", path_) : Fault(path_.string(), " is cut short");
    }
    bytes = bytes.subspan(count);
    offset += count;
  }
}

std::string File::read(int64_t offset, int64_t count) const {
  std::string bytes(count, '\0');
  read(offset, bytes);
  return bytes;
}

void File::write(int64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = despite_signals(
        [&] { return ::pwrite(descriptor_.get(), bytes.data(), bytes.size(), offset); });
    if (count <= 0) {
      throw system_fault("write", path_);
    }
    bytes.remove_prefix(count);
    offset += count;
    bytes_held_back_ += count;
  }
  // The disk then works while the rest is copied, and pages that it has taken are used again, so a
  // save does not fill the page cache. Both are only hints: `sync` reports any error.
  if (bytes_held_back_ >= int64_t{16} << 20) {
    ::sync_file_range(descriptor_.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
    ::posix_fadvise(descriptor_.get(), 0, 0, POSIX_FADV_DONTNEED);
    bytes_held_back_ = 0;
  }
}

void File::sync() const {
  if (despite_signals([&] { return ::fsync(descriptor_.get()); }) != 0) {
    throw system_fault("write", path_);
  }
}

std::string read_text(const Path& path, int64_t longest) {
  const File file = File::open(path);
  if (file.size() > longest) {
    throw Fault(path.string(), " has ", file.size(), " bytes, more than the limit of ", longest);
  }
  return file.read(0, file.size());
}

void write_text(const Path& path, std::string_view text) {
  File file = File::create(path);
  file.write(0, text);
  file.sync();
}

bool path_exists(const Path& path) {
  struct stat status{};
  if (::lstat(path.c_str(), &status) == 0) {
    return true;
  }
  if (errno != ENOENT && errno != ENOTDIR && errno != ENAMETOOLONG) {
    throw system_fault("look at", path);
  }
  return false;
}

bool is_folder(const Path& path) {
  std::error_code error;
  return std::filesystem::is_directory(path, error);
}

std::vector<std::string> names_in(const Path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error) {
    throw Fault("could not list ", folder.string(), ": ", error.message());
  }
  std::ranges::sort(names);
  return names;
}

void make_folders(const Path& folder) {
  if (is_folder(folder) || folder == folder.root_path()) {
    return;
  }
  make_folders(folder.parent_path());
  if (::mkdir(folder.c_str(), 0777) != 0 && !(errno == EEXIST && is_folder(folder))) {
    throw system_fault("make the folder", folder);
  }
  sync_folder(folder.parent_path());
}

void sync_folder(const Path& folder) {
  const Descriptor descriptor = open_path(folder, O_RDONLY | O_DIRECTORY, "open");
  // Some file systems have no such call for a folder.
  if (despite_signals([&] { return ::fsync(descriptor.get()); }) != 0 && errno != EINVAL &&
      errno != ENOTSUP) {
    throw system_fault("write", folder);
  }
}

void rename_path(const Path& from, const Path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) {
    throw system_fault(("rename " + from.string() + " to").c_str(), to);
  }
}

void remove_file(const Path& path) {
  if (::unlink(path.c_str()) != 0 && errno != ENOENT) {
    throw system_fault("remove", path);
  }
}

Path resolved(const Path& path) {
  if (path.empty() || path.native().find('\0') != std::string::npos) {
    throw Fault("the path is empty, or holds a zero byte");
  }
  std::error_code error;
  Path whole = std::filesystem::absolute(path, error);
  // Link by link, since the last may lead to a folder that a save has yet to make.
  for (int links = 0; !error && links < 40; ++links) {
    whole = std::filesystem::weakly_canonical(whole, error);
    whole = whole.has_filename() ? whole : whole.parent_path();
    std::error_code is_no_link;
    const Path target = std::filesystem::read_symlink(whole, is_no_link);
    if (is_no_link) {
      break;
    }
    whole = whole.parent_path() / target;
  }
  if (error) {
    throw Fault("could not follow the path ", path.string(), ": ", error.message());
  }
  return whole;
}

std::string random_token() {
  std::random_device random;
  return crc_text(random()) + crc_text(random());
}

}  // namespace shardine::detail
