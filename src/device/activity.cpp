#include "device/activity.h"

#include <array>
#include <atomic>
#include <string>
#include <utility>

namespace shardine::detail {
namespace {

constexpr std::array kActivityNames{"check", "gather", "reduce", "step", "wait"};

std::array<std::atomic<int64_t>, kActivityNames.size()> nanoseconds;
std::array<std::atomic<int64_t>, static_cast<size_t>(Count::kBytesReceived) + 1> counts;
thread_local ActivityScope* innermost = nullptr;

}  // namespace

ActivityScope::ActivityScope(Activity activity, std::string_view subject)
    : activity_(activity),
      subject_(subject.empty() && innermost != nullptr ? innermost->subject_ : subject),
      outer_(innermost),
      begin_(std::chrono::steady_clock::now()) {
  if (range_.isActive() && (outer_ == nullptr || outer_->activity_ != activity)) {
    range_.before(c10::str("shardine::", kActivityNames.at(static_cast<size_t>(activity)),
                           subject_.empty() ? "" : " ", subject_));
  }
  innermost = this;
}

ActivityScope::~ActivityScope() {
  const std::chrono::nanoseconds time = std::chrono::steady_clock::now() - begin_;
  nanoseconds[static_cast<size_t>(activity_)].fetch_add((time - inside_).count(),
                                                        std::memory_order_relaxed);
  if (outer_ != nullptr) {
    outer_->inside_ += time;
  }
  innermost = outer_;
}

void add_to(Count count, int64_t amount) {
  counts[static_cast<size_t>(count)].fetch_add(amount, std::memory_order_relaxed);
}

int64_t total_of(Count count) { return counts[static_cast<size_t>(count)]; }

double seconds_in(Activity activity) {
  return static_cast<double>(nanoseconds[static_cast<size_t>(activity)]) / 1e9;
}

}  // namespace shardine::detail
