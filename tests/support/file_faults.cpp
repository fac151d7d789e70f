#include "file_faults.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdarg>
#include <cstdio>

FileFaults& file_faults() {
  static FileFaults faults;
  return faults;
}

namespace {

bool fails(char operation, std::string_view path) {
  FileFaults& faults = file_faults();
  if (faults.mark.empty() || path.find(faults.mark) == std::string_view::npos) {
    return false;
  }
  const int index = static_cast<int>(faults.log.size());
  faults.log += operation;
  errno = ENOSPC;
  return index == faults.failing || (faults.is_for_good && index > faults.failing);
}

bool fails(char operation, int descriptor) {
  if (file_faults().mark.empty()) {
    return false;
  }
  std::array<char, 4096> path{};
  const std::string link = "/proc/self/fd/" + std::to_string(descriptor);
  return ::readlink(link.c_str(), path.data(), path.size() - 1) > 0 &&
         fails(operation, path.data());
}

int unless(bool has_failed, auto... call) {
  return has_failed ? -1 : static_cast<int>(::syscall(call...));
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,
// modernize-avoid-variadic-functions)
extern "C" {

int open(const char* path, int flags, ...) {
  std::va_list rest;
  va_start(rest, flags);
  const int mode = va_arg(rest, int);
  va_end(rest);
  return unless(fails('o', path), SYS_openat, AT_FDCWD, path, flags, mode);
}

int mkdir(const char* path, mode_t mode) noexcept {
  return unless(fails('m', path), SYS_mkdirat, AT_FDCWD, path, mode);
}

ssize_t pwrite(int descriptor, const void* data, size_t size, off_t offset) {
  return unless(fails('w', descriptor), SYS_pwrite64, descriptor, data, size, offset);
}

ssize_t pread(int descriptor, void* data, size_t size, off_t offset) {
  return unless(fails('r', descriptor), SYS_pread64, descriptor, data, size, offset);
}

int fsync(int descriptor) { return unless(fails('s', descriptor), SYS_fsync, descriptor); }

int rename(const char* from, const char* to) noexcept {
  return unless(fails('n', from), SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, 0);
}

int renameat2(int from_folder, const char* from, int to_folder, const char* to,
              unsigned flags) noexcept {
  if (file_faults().refuses_exchange) {
    errno = EINVAL;
    return -1;
  }
  return unless(fails('x', from), SYS_renameat2, from_folder, from, to_folder, to, flags);
}

int unlink(const char* path) noexcept {
  return unless(fails('u', path), SYS_unlinkat, AT_FDCWD, path, 0);
}

int rmdir(const char* path) noexcept {
  return unless(fails('d', path), SYS_unlinkat, AT_FDCWD, path, AT_REMOVEDIR);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name,
// modernize-avoid-variadic-functions)
