#pragma once

#include "base/text.h"

#include <shardine/error.h>

#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

namespace shardine::detail {

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (fd_ >= 0) {
      ::close(fd_);
    }
  }

  [[nodiscard]] int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  /// Hands it to another owner.
  int release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

/// The result of a system call, or an `Error` that says what could not be done.
template <typename T>
T checked(T result, const char* action) {
  if (result < 0) {
    throw Error(error_text("system", "could not ", action, ": ",
                           std::generic_category().message(errno), "."));
  }
  return result;
}

}  // namespace shardine::detail
