#include "file_faults.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <map>
#include <mutex>

FileFaults& file_faults() {
  static auto* const faults = new FileFaults();
  return *faults;
}

namespace {

using std::chrono::steady_clock;

bool is_marked(std::string_view path) {
  return !file_faults().mark.empty() && path.find(file_faults().mark) != std::string_view::npos;
}

std::string path_of(int descriptor) {
  std::array<char, 4096> path{};
  if (!file_faults().mark.empty()) {
    const std::string link = "/proc/self/fd/" + std::to_string(descriptor);
    std::ignore = ::readlink(link.c_str(), path.data(), path.size() - 1);
  }
  return path.data();
}

struct stat real_status(const std::string& path) {
  struct stat status{};
  ::fstatat(AT_FDCWD, path.c_str(), &status, AT_SYMLINK_NOFOLLOW);
  return status;
}

bool refuses(bool applies, int error) {
  errno = applies ? error : errno;
  return applies;
}

bool fails(char operation, std::string_view path) {
  static std::mutex mutex;
  const bool changes_nothing = operation == 'o' || operation == 'r' || operation == 's';
  if (!is_marked(path) || (file_faults().kills && changes_nothing)) {
    return false;
  }
  const std::scoped_lock lock(mutex);
  FileFaults& faults = file_faults();
  const int index = static_cast<int>(faults.log.size());
  faults.log += operation;
  if (index == faults.failing && faults.kills) {
    ::kill(::getpid(), SIGKILL);
    ::pause();
  }
  return refuses(index == faults.failing || (faults.is_for_good != 0 && index > faults.failing),
                 faults.error);
}

std::map<std::string, steady_clock::time_point>& misses() {
  static auto* const until = new std::map<std::string, steady_clock::time_point>();
  return *until;
}

/// Looks up each part of the path, and remembers the first that is missing.
bool is_cached_as_missing(const std::string& path) {
  if (file_faults().caches_misses == 0 || !is_marked(path)) {
    return false;
  }
  for (size_t end = 0; end != std::string::npos;) {
    const std::string part = path.substr(0, end = path.find('/', end + 1));
    if (misses()[part] > steady_clock::now()) {
      return refuses(true, ENOENT);
    }
    if (real_status(part).st_mode == 0) {
      misses()[part] = steady_clock::now() + std::chrono::milliseconds(file_faults().caches_misses);
      return false;
    }
  }
  return false;
}

/// A host knows what it has made itself.
int after_making(const char* path, int result) {
  if (result >= 0 && file_faults().caches_misses > 0) {
    std::erase_if(misses(), [&](const auto& each) { return each.first.starts_with(path); });
  }
  return result;
}

bool is_on_bucket(std::string_view path) { return file_faults().is_bucket != 0 && is_marked(path); }

bool lacks_links(std::string_view path) {
  return refuses(is_on_bucket(path) || (file_faults().has_no_links != 0 && is_marked(path)), EPERM);
}

int unless(bool has_failed, auto... call) {
  return has_failed ? -1 : static_cast<int>(::syscall(call...));
}

int open_at(int folder, const char* path, int flags, std::va_list rest) {
  const int mode = va_arg(rest, int);
  const bool creates = (flags & O_CREAT) != 0;
  const bool overwrites = (flags & O_ACCMODE) != O_RDONLY && (flags & O_EXCL) == 0 &&
                          is_on_bucket(path) && real_status(path).st_mode != 0;
  const int result =
      unless(refuses(overwrites, EPERM) || (!creates && is_cached_as_missing(path)) ||
                 fails(creates ? 'c' : 'o', path),
             SYS_openat, folder, path, flags, mode);
  return creates ? after_making(path, result) : result;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,
// modernize-avoid-variadic-functions)
extern "C" {

void set_file_faults(const char* mark, const int* numbers) {
  file_faults() = {mark,       numbers[0], numbers[1], numbers[2], numbers[3],
                   numbers[4], numbers[5], numbers[6], numbers[7], numbers[8]};
}

const char* file_faults_log() { return file_faults().log.c_str(); }

int open(const char* path, int flags, ...) {
  std::va_list rest;
  va_start(rest, flags);
  const int result = open_at(AT_FDCWD, path, flags, rest);
  va_end(rest);
  return result;
}

int open64(const char* path, int flags, ...) __attribute__((alias("open")));

int openat(int folder, const char* path, int flags, ...) {
  std::va_list rest;
  va_start(rest, flags);
  const int result = open_at(folder, path, flags, rest);
  va_end(rest);
  return result;
}

int stat(const char* path, struct stat* status) noexcept {
  return is_cached_as_missing(path) ? -1 : ::fstatat(AT_FDCWD, path, status, 0);
}

int lstat(const char* path, struct stat* status) noexcept {
  return is_cached_as_missing(path) ? -1 : ::fstatat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}

int mkdir(const char* path, mode_t mode) noexcept {
  return after_making(path, unless(fails('m', path), SYS_mkdirat, AT_FDCWD, path, mode));
}

ssize_t pwrite(int descriptor, const void* data, size_t size, off_t offset) {
  const std::string path = path_of(descriptor);
  const bool is_out_of_order = is_on_bucket(path) && offset != real_status(path).st_size;
  return unless(refuses(is_out_of_order, EINVAL) || fails('w', path), SYS_pwrite64, descriptor,
                data, size, offset);
}

ssize_t pread(int descriptor, void* data, size_t size, off_t offset) {
  return fails('r', path_of(descriptor)) ? -1
                                         : ::syscall(SYS_pread64, descriptor, data, size, offset);
}

int fsync(int descriptor) { return unless(fails('s', path_of(descriptor)), SYS_fsync, descriptor); }

int renameat2(int from_folder, const char* from, int to_folder, const char* to,
              unsigned flags) noexcept {
  const bool is_folder_stuck =
      file_faults().renames_no_folder && is_marked(from) && S_ISDIR(real_status(from).st_mode);
  const bool has_failed =
      refuses(is_on_bucket(from), ENOSYS) || refuses(is_folder_stuck, EXDEV) || fails('n', from);
  return after_making(to,
                      unless(has_failed, SYS_renameat2, from_folder, from, to_folder, to, flags));
}

int rename(const char* from, const char* to) noexcept {
  return renameat2(AT_FDCWD, from, AT_FDCWD, to, 0);
}

int link(const char* from, const char* to) noexcept {
  return after_making(
      to, unless(lacks_links(to) || fails('l', to), SYS_linkat, AT_FDCWD, from, AT_FDCWD, to, 0));
}

int symlink(const char* from, const char* to) noexcept {
  return after_making(to,
                      unless(lacks_links(to) || fails('l', to), SYS_symlinkat, from, AT_FDCWD, to));
}

int chmod(const char* path, mode_t mode) noexcept {
  return unless(refuses(is_on_bucket(path), EPERM), SYS_fchmodat, AT_FDCWD, path, mode);
}

int unlink(const char* path) noexcept {
  return unless(fails('u', path), SYS_unlinkat, AT_FDCWD, path, 0);
}

int rmdir(const char* path) noexcept {
  return unless(fails('d', path), SYS_unlinkat, AT_FDCWD, path, AT_REMOVEDIR);
}

int flock(int descriptor, int operation) noexcept {
  return file_faults().host != 0 ? 0 : unless(false, SYS_flock, descriptor, operation);
}

int uname(utsname* system) noexcept {
  const int result = unless(false, SYS_uname, system);
  if (file_faults().host != 0) {
    std::snprintf(system->nodename, sizeof(system->nodename), "host-%d", file_faults().host);
  }
  return result;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name,
// modernize-avoid-variadic-functions)
