#include "checkpoint/pending_save.h"

#include "base/text.h"

#include <shardine/error.h>

#include <cstdlib>
#include <iostream>
#include <mutex>
#include <thread>
#include <utility>

namespace shardine::detail {
namespace {

struct Last {
  std::mutex mutex;
  std::shared_ptr<PendingSave> save;
};

Last& last_save() {
  static auto* const last = new Last();  // it is used at exit
  return *last;
}

std::shared_ptr<PendingSave> exchange_last(std::shared_ptr<PendingSave> next) {
  const std::scoped_lock lock(last_save().mutex);
  return std::exchange(last_save().save, std::move(next));
}

std::shared_ptr<PendingSave> copy_of_last() {
  const std::scoped_lock lock(last_save().mutex);
  return last_save().save;
}

void finish_at_exit(int status, void* /*unused*/) {
  if (PendingSave::has_last_failed() && status == 0) {
    std::exit(EXIT_FAILURE);  // glibc then runs the remaining handlers, and takes this status
  }
}

}  // namespace

std::shared_ptr<PendingSave> PendingSave::start(std::function<void()> work) {
  // Handlers run in reverse, so this one does while all that a save uses is still there.
  [[maybe_unused]] static const int registered = ::on_exit(finish_at_exit, nullptr);
  auto pending = std::make_shared<PendingSave>();
  // The work is destroyed before the result is ready, since the process may then exit.
  std::packaged_task<void()> task(
      [work = std::move(work)]() mutable { std::exchange(work, {})(); });
  pending->result_ = task.get_future();
  std::thread(std::move(task)).detach();
  exchange_last(pending);
  return pending;
}

void PendingSave::finish_last() {
  const std::shared_ptr<PendingSave> last = exchange_last(nullptr);
  try {
    if (last && !last->is_error_seen_) {
      last->wait();
    }
  } catch (const std::exception& error) {
    const std::string text =
        c10::str(summary_of(error), " That is the error of the asynchronous save before ",
                 "this call, which has done nothing.");
    if (dynamic_cast<const PeerError*>(&error) != nullptr) {
      throw PeerError(text);
    }
    throw Error(text);
  }
}

void PendingSave::await_last() {
  const std::shared_ptr<PendingSave> last = copy_of_last();
  if (last && ::getpid() == last->process_) {
    last->result_.wait();
  }
}

bool PendingSave::has_last_failed() noexcept {
  const std::shared_ptr<PendingSave> last = copy_of_last();
  return last && last->wait_and_print();
}

bool PendingSave::is_done() const {
  return result_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void PendingSave::wait() {
  if (::getpid() == process_) {
    result_.wait();
    is_error_seen_ = true;
    result_.get();
  }
}

bool PendingSave::wait_and_print() noexcept {
  try {
    if (::getpid() == process_ && !is_error_seen_) {
      result_.get();
    }
    return false;
  } catch (const std::exception& error) {
    if (!is_error_printed_.exchange(true)) {
      std::cerr << "An asynchronous save failed: " << error.what() << '\n';
    }
    return true;
  }
}

}  // namespace shardine::detail
