#include "comm/thread_guard.h"

#include "base/text.h"
#include "compat/autograd.h"

#include <shardine/error.h>

namespace shardine::detail {

bool ThreadGuard::is_free_for_this_thread() const {
  return (turns_ == 0 || holder_ == std::this_thread::get_id()) &&
         (!pass_admits_ || pass_admits_());
}

void ThreadGuard::admit(const Site& site) {
  if (!is_free_for_this_thread()) {
    has_seen_threads_ = true;
    throw Error(error_text(
        site.operation, "two threads use one group at once: this thread entered ", site.topic,
        " while another thread is in ", busy_with_, ". Make all calls on a group's sharded models ",
        "from one thread at a time, in the same order on every rank. For work in the background, ",
        "use a copy of the model that is not sharded."));
  }
  if (pass_admits_) {
    return;
  }
  if (turns_ == 0) {
    busy_with_ = site.topic;
  }
  if (!in_backward()) {  // autograd's threads are not the program's
    first_user_ = first_user_.value_or(std::this_thread::get_id());
    has_seen_threads_ = has_seen_threads_ || first_user_ != std::this_thread::get_id();
  }
}

ThreadGuard::Turn::Turn(ThreadGuard& guard, const Site& site) : guard_(guard) {
  if (!guard_.is_solo_) {
    const std::scoped_lock lock(guard_.mutex_);
    guard_.admit(site);
    guard_.holder_ = std::this_thread::get_id();
    ++guard_.turns_;
  }
}

ThreadGuard::Turn::~Turn() {
  if (!guard_.is_solo_) {
    const std::scoped_lock lock(guard_.mutex_);
    --guard_.turns_;
  }
}

void ThreadGuard::begin_pass(const Site& site, std::function<bool()> admits_this_thread) {
  if (!is_solo_) {
    const std::scoped_lock lock(mutex_);
    admit(site);
    pass_admits_ = std::move(admits_this_thread);
  }
}

void ThreadGuard::end_pass() noexcept {
  const std::scoped_lock lock(mutex_);
  pass_admits_ = nullptr;
}

void ThreadGuard::note_agreement() {
  const std::scoped_lock lock(mutex_);
  last_to_agree_ = std::this_thread::get_id();
}

bool ThreadGuard::may_transfer() {
  const std::scoped_lock lock(mutex_);
  const bool may = is_solo_ || (is_free_for_this_thread() &&
                                (pass_admits_ || last_to_agree_ == std::this_thread::get_id()));
  has_lost_a_transfer_ = has_lost_a_transfer_ || !may;
  return may;
}

bool ThreadGuard::has_lost_a_transfer() const {
  const std::scoped_lock lock(mutex_);
  return has_lost_a_transfer_;
}

bool ThreadGuard::has_seen_threads() const {
  const std::scoped_lock lock(mutex_);
  return has_seen_threads_;
}

void ThreadGuard::note_threads_elsewhere() {
  const std::scoped_lock lock(mutex_);
  has_seen_threads_ = true;
}

const char* ThreadGuard::hint() const {
  return has_seen_threads() ? " Several threads have used this group, and their calls may come in "
                              "another order on each rank; use it from one thread."
                            : "";
}

}  // namespace shardine::detail
