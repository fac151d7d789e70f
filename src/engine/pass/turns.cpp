#include "engine/pass/turns.h"

#include <c10/util/ScopeExit.h>

namespace shardine::detail {

void Turns::lock() {
  mutex_.lock();
  ++depth_;
}

bool Turns::try_lock_for(std::chrono::milliseconds timeout) {
  const bool is_locked = mutex_.try_lock() || mutex_.try_lock_for(timeout);
  if (is_locked) {
    ++depth_;
  }
  return is_locked;
}

void Turns::unlock() {
  --depth_;
  mutex_.unlock();
}

void Turns::wake() { changed_.notify_all(); }

bool Turns::await(std::chrono::milliseconds timeout, c10::function_ref<bool()> is_done) {
  // Inside a hook the lock stays held, so no other thread could change anything.
  return is_done() || (depth_ == 1 && changed_.wait_for(*this, timeout, is_done));
}

bool Turns::await_turn(std::chrono::milliseconds timeout, c10::function_ref<bool()> ends_wait,
                       c10::function_ref<bool()> is_idle) {
  if (is_idle() ? queue_.empty() || depth_ > 1 : ends_wait()) {
    return true;
  }
  const std::thread::id self = queue_.emplace_back(std::this_thread::get_id());
  const auto leave = c10::make_scope_exit([&] {
    std::erase(queue_, self);
    wake();
  });
  return await(timeout, [&] { return is_idle() ? queue_.front() == self : ends_wait(); });
}

}  // namespace shardine::detail
