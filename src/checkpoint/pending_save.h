#pragma once

#include <unistd.h>

#include <atomic>
#include <functional>
#include <future>
#include <memory>

namespace shardine::detail {

/// A save that goes on in a thread. A process has one at a time.
class PendingSave {
 public:
  static std::shared_ptr<PendingSave> start(std::function<void()> work);
  /// Waits for the last one, and throws its error unless `wait` has.
  static void finish_last();
  /// Only waits.
  static void await_last();
  /// `wait_and_print` for the last one. It runs at exit, where an error makes the status 1.
  static bool has_last_failed() noexcept;

  [[nodiscard]] bool is_done() const;
  /// Throws its error, at every call.
  void wait();
  /// For where nothing can be thrown: waits, and prints an error that nobody has seen. Returns
  /// whether there is one.
  bool wait_and_print() noexcept;

 private:
  std::shared_future<void> result_;
  std::atomic<bool> is_error_seen_ = false;
  std::atomic<bool> is_error_printed_ = false;
  pid_t process_ = ::getpid();  ///< a forked child has no such thread
};

}  // namespace shardine::detail
