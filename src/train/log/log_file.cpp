#include "train/log/log_file.h"

#include <fcntl.h>
#include <sys/stat.h>

namespace shardine::detail {
namespace {

Path replacement_of(const Path& path) {
  return path.parent_path() / c10::str(".", path.filename().string(), ".shardine-new");
}

}  // namespace

LogFile::LogFile(Path path)
    : path_(std::move(path)),
      descriptor_(::open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666)) {
  struct stat status{};
  if (!descriptor_ || ::fstat(descriptor_.get(), &status) != 0) {
    throw system_fault("append to", path_);
  }
  size_ = status.st_size;
}

void LogFile::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(::write(descriptor_.get(), bytes.data(), bytes.size()));
    if (count <= 0) {
      throw system_fault("append to", path_);
    }
    bytes.remove_prefix(count);
    size_ += count;
  }
}

void LogFile::sync() const {
  if (TEMP_FAILURE_RETRY(::fsync(descriptor_.get())) != 0) {
    throw system_fault("write", path_);
  }
}

bool LogFile::is_changed() const {
  struct stat own{};
  struct stat named{};
  return ::fstat(descriptor_.get(), &own) != 0 || ::stat(path_.c_str(), &named) != 0 ||
         own.st_ino != named.st_ino || named.st_size != size_;
}

std::string text_of_log(const Path& path) {
  return path_exists(resolved(path)) ? read_text(path, std::numeric_limits<int64_t>::max()) : "";
}

void truncate_log(const Path& path, int64_t size) {
  if (::truncate(path.c_str(), size) != 0) {
    throw system_fault("truncate", path);
  }
}

void replace_log(const Path& path, std::string_view text) {
  const Path target = resolved(path);
  const Path replacement = replacement_of(target);
  finish_replacing(target);
  local_store().write_all(replacement, text, local_store().access_of(target));
  if (local_store().move(replacement, target) == Store::Move::kUnsupported) {
    sync_path(target.parent_path());
    const LogFile exists(target);
    truncate_log(target, 0);
    finish_replacing(target);
  }
}

void finish_replacing(const Path& path) {
  const Path replacement = replacement_of(resolved(path));
  if (!path_exists(replacement)) {
    return;
  }
  const std::string text = text_of_log(replacement);
  // The file is truncated only once its replacement is complete.
  if (const std::string copied = text_of_log(path); path_exists(path) && text.starts_with(copied)) {
    LogFile file(path);
    file.append(std::string_view(text).substr(copied.size()));
    file.sync();
  }
  local_store().remove(replacement);
}

}  // namespace shardine::detail
