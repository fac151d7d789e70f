#include <shardine/train/callbacks.h>

#include "base/text.h"

#include <shardine/error.h>

namespace shardine {

double Monitor::score(const Metrics& metrics) const {
  if (const auto found = metrics.find(name); found != metrics.end()) {
    return maximize ? -found->second : found->second;
  }
  std::string names;
  for (const auto& [other, value] : metrics) {
    names += c10::str(names.empty() ? "" : ", ", "'", other, "'");
  }
  throw Error(detail::error_text("fit", "there is no metric '", name, "' to monitor, only ",
                                 names.empty() ? "none" : names,
                                 ". Name one of those, or log it."));
}

EarlyStopping::EarlyStopping(EarlyStoppingOptions options) : options_(std::move(options)) {
  detail::require("fit", options_.patience >= 1, "patience must be at least 1",
                  static_cast<double>(options_.patience));
  detail::require("fit", options_.min_delta >= 0, "min_delta must not be negative",
                  options_.min_delta);
}

void EarlyStopping::on_start(Progress& progress) {
  progress.stop = progress.stop || waited_ >= options_.patience;
}

void EarlyStopping::on_validation(Progress& progress) {
  const double score = options_.monitor.score(progress.metrics);
  const bool has_improved = score < best_ - options_.min_delta;
  best_ = has_improved ? score : best_;
  waited_ = has_improved ? 0 : waited_ + 1;
  on_start(progress);
}

void TimeLimit::on_start(Progress& /*progress*/) { start_ = std::chrono::steady_clock::now(); }

void TimeLimit::on_step(Progress& progress) {
  progress.stop = progress.stop || std::chrono::steady_clock::now() - start_ >= limit_;
}

Every::Every(int64_t steps, std::function<void(Progress&)> action)
    : steps_(steps), action_(std::move(action)) {
  detail::require("fit", steps >= 1, "the steps between calls must be at least 1",
                  static_cast<double>(steps));
}

void Every::on_step(Progress& progress) {
  if (progress.step % steps_ == 0) {
    action_(progress);
  }
}

}  // namespace shardine
