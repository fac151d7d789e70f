#include "checkpoint/reading/held_checkpoint.h"

#include "checkpoint/reading/series.h"

#include <pthread.h>

#include <mutex>
#include <thread>

namespace shardine::detail {
namespace {

class HeldCheckpoint {
 public:
  static HeldCheckpoint& of_process() {
    // NOLINTNEXTLINE(misc-static-initialization-cycle): the handlers run only at a later fork
    static HeldCheckpoint* const held = [] {
      ::pthread_atfork([] { of_process().mutex_.lock(); }, [] { of_process().mutex_.unlock(); },
                       [] {
                         of_process().source_.reset();
                         of_process().has_timer_ = false;
                         of_process().mutex_.unlock();
                       });
      return new HeldCheckpoint();  // its timer may outlive `main`
    }();
    return *held;
  }

  void hold(Path path, Source source) {
    const std::scoped_lock lock(mutex_);
    if (!has_timer_) {
      std::thread([this] { let_go_in_time(); }).detach();
      has_timer_ = true;
    }
    path_ = std::move(path);
    source_ = std::move(source);
    until_ = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  }

  std::optional<Source> take(const Path& path) {
    const std::scoped_lock lock(mutex_);
    std::optional<Source> source = std::exchange(source_, std::nullopt);
    return path == path_ ? std::move(source) : std::nullopt;
  }

 private:
  void let_go_in_time() {
    std::unique_lock lock(mutex_);
    while (source_ && std::chrono::steady_clock::now() < until_) {
      lock.unlock();
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
      lock.lock();
    }
    source_.reset();
    has_timer_ = false;
  }

  std::mutex mutex_;
  Path path_;
  std::optional<Source> source_;
  std::chrono::steady_clock::time_point until_;
  bool has_timer_ = false;
};

}  // namespace

std::optional<Latest> find_and_hold_latest(const Path& folder) {
  std::optional<Source> latest = latest_in(store_of(expanded(folder)), folder);
  if (!latest) {
    return std::nullopt;
  }
  const Path path = latest->path();
  const int64_t saved_at = latest->manifest().saved_at;
  if (!is_url(path) && latest->hold_files()) {
    HeldCheckpoint::of_process().hold(absolute_path(path), std::move(*latest));
  }
  return Latest{path, saved_at};
}

std::optional<Source> take_held_checkpoint(const Path& path) {
  return HeldCheckpoint::of_process().take(path.empty() ? path : absolute_path(path));
}

}  // namespace shardine::detail
