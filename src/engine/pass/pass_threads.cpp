#include "engine/pass/pass_threads.h"

#include "compat/autograd.h"

#include <algorithm>

namespace shardine::detail {

PassThreads::PassThreads(std::thread::id origin) : origin_(origin) { add_current(); }

void PassThreads::add_current() {
  if (!on_autograd_thread()) {
    threads_.push_back(std::this_thread::get_id());
  }
  if (in_backward() && std::ranges::count(backwards_, running_backward_id()) == 0) {
    backwards_.push_back(running_backward_id());
  }
}

bool PassThreads::admits(std::thread::id origin) {
  const std::scoped_lock lock(mutex_);
  if (std::ranges::count(threads_, std::this_thread::get_id()) > 0) {
    return true;
  }
  const std::thread::id unknown;
  if ((in_backward() && std::ranges::count(backwards_, running_backward_id()) > 0) ||
      (on_autograd_thread() && origin == origin_)) {
    add_current();
    return true;
  }
  return on_autograd_thread() && (origin == unknown || origin_ == unknown);
}

void PassThreads::add(std::thread::id thread) {
  const std::scoped_lock lock(mutex_);
  threads_.push_back(thread);
}

void PassThreads::remove(std::thread::id thread) {
  const std::scoped_lock lock(mutex_);
  threads_.erase(std::ranges::find(threads_, thread));
}

}  // namespace shardine::detail
