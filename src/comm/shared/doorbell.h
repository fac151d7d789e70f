#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <ctime>

namespace shardine::detail {

/// Lets one process sleep until another has changed shared memory. The sleeper reads `rings`, then
/// looks for work, then sleeps: a ring in between ends the sleep at once.
class Doorbell {
 public:
  void ring() {
    rings_.fetch_add(1);
    if (sleeping_.load()) {
      ::syscall(SYS_futex, &rings_, FUTEX_WAKE, 1, nullptr, nullptr, 0);
    }
  }

  [[nodiscard]] uint32_t rings() const { return rings_.load(); }

  /// `limit` must be under a second.
  void sleep(uint32_t rings_seen, std::chrono::nanoseconds limit) {
    const timespec timeout{.tv_sec = 0, .tv_nsec = limit.count()};
    sleeping_.store(true);
    ::syscall(SYS_futex, &rings_, FUTEX_WAIT, rings_seen, &timeout, nullptr, 0);
    sleeping_.store(false);
  }

 private:
  std::atomic<uint32_t> rings_;
  std::atomic<bool> sleeping_;
};

}  // namespace shardine::detail
