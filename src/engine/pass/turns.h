#pragma once

// Note [Threads]
// An engine runs one pass at a time. On a group of one, a thread that does not belong to that pass
// waits for its end. On several ranks it gets an error, since the ranks could take their threads in
// different orders. So does a second backward on an accelerator, since its waiting would block
// the one autograd thread that both need.

#include <c10/util/FunctionRef.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

namespace shardine::detail {

/// An engine's lock, and the queue of threads that wait to begin a pass. The lock is recursive,
/// since the user's hooks run under it, and is held only while the engine works, not for a pass.
class Turns {
 public:
  void lock();
  bool try_lock_for(std::chrono::milliseconds timeout);
  void unlock();

  // These need the lock. The two that wait return false at the timeout.

  bool await(std::chrono::milliseconds timeout, c10::function_ref<bool()> is_done);
  /// Waits until the engine `is_idle` and no thread has waited longer, or a pass is running and
  /// `ends_wait` for this thread.
  bool await_turn(std::chrono::milliseconds timeout, c10::function_ref<bool()> ends_wait,
                  c10::function_ref<bool()> is_idle);
  /// Something has changed that a thread may be waiting for.
  void wake();

 private:
  std::recursive_timed_mutex mutex_;
  int depth_ = 0;
  std::condition_variable_any changed_;
  std::deque<std::thread::id> queue_;
};

}  // namespace shardine::detail
