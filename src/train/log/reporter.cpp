#include "train/log/reporter.h"

#include "device/host_memory.h"

#include <cmath>
#include <utility>

namespace shardine::detail {

Reporter::Reporter(const TrainerOptions& options, Group group, Progress& progress)
    : options_(options),
      group_(std::move(group)),
      progress_(progress),
      display_(group_.rank() == 0 && options.progress) {}

void Reporter::start_journal(const FolderClaim& claim) {
  if (const std::string& notice = journal_.emplace(claim, progress_.step).notice();
      !notice.empty()) {
    display_.say(notice);
  }
}

void Reporter::add_step(double counted, std::chrono::duration<double> time) {
  counted_ += counted;
  busy_ += time;
}

void Reporter::report_training(Stepper& stepper, int64_t last_step) {
  if (busy_.count() == 0) {
    return;
  }
  Metrics metrics = stepper.means().take(group_, "");
  const Metrics shown = metrics;
  const std::vector<double> sums =
      summed(group_, "the use of memory and time",
             {proportional_memory(), std::exchange(busy_, {}).count()});
  const double rate = std::exchange(counted_, 0) * group_.size() / sums[1];
  metrics.insert({{"lr", progress_.metrics["lr"]},
                  {options_.count_name + "_per_second", rate},
                  {"memory_mb", sums[0] / 1e6}});
  metrics.merge(stepper.take_norms());
  if (stepper.scaler().is_enabled()) {
    metrics.emplace("loss_scale", stepper.scaler().get_scale());
  }
  record(metrics);
  display_.report(progress_.step, last_step, shown,
                  c10::str(std::llround(rate), " ", as_utf8(options_.count_name), "/s  ",
                           std::llround(sums[0] / 1e6), " MB"));
}

void Reporter::report_validation(const Metrics& metrics, int64_t last_step) {
  record(metrics);
  display_.announce(progress_.step, last_step, metrics);
}

void Reporter::sync() const {
  if (journal_) {
    journal_->sync();
  }
}

void Reporter::record(const Metrics& metrics) {
  for (const auto& [name, value] : metrics) {
    progress_.metrics[name] = value;
  }
  if (journal_) {
    journal_->add(progress_.step, progress_.epoch, metrics);
  }
}

}  // namespace shardine::detail
