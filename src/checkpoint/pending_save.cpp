#include "checkpoint/pending_save.h"

#include "comm/text.h"

#include <shardine/error.h>

#include <iostream>
#include <mutex>
#include <thread>
#include <utility>

namespace shardine::detail {
namespace {

std::shared_ptr<PendingSave> exchange_last(std::shared_ptr<PendingSave> next) {
  static std::mutex mutex;
  static std::shared_ptr<PendingSave> last;
  const std::scoped_lock lock(mutex);
  return std::exchange(last, std::move(next));
}

}  // namespace

std::shared_ptr<PendingSave> PendingSave::start(std::function<void()> work) {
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
    throw Error(c10::str(summary_of(error), " That is the error of the asynchronous save before ",
                         "this call, which has done nothing."));
  }
}

void PendingSave::await_last() {
  const std::shared_ptr<PendingSave> last = exchange_last(nullptr);
  exchange_last(last);
  if (last && ::getpid() == last->process_) {
    last->result_.wait();
  }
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

void PendingSave::wait_and_print() noexcept {
  try {
    if (::getpid() == process_ && !is_error_seen_) {
      result_.get();
    }
  } catch (const std::exception& error) {
    std::cerr << "An asynchronous save failed: " << error.what() << '\n';
  }
}

}  // namespace shardine::detail
