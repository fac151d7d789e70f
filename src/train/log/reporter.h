#pragma once

#include "train/log/display.h"
#include "train/log/journal.h"
#include "train/stepper.h"

#include <shardine/train/options.h>

#include <chrono>
#include <optional>

namespace shardine::detail {

/// Brings the metrics of a fit to its `Progress`, and on rank 0 to the display and the journal.
class Reporter {
 public:
  Reporter(const TrainerOptions& options, Group group, Progress& progress);

  /// On rank 0, once the progress is that which the fit goes on from.
  void start_journal(const FolderClaim& claim);
  /// Notes a step: how much all ranks counted in it, and how long it took here.
  void add_step(double counted, std::chrono::duration<double> time);
  /// Collective: reports the steps since the last report, if there were any.
  void report_training(Stepper& stepper, int64_t last_step);
  void report_validation(const Metrics& metrics, int64_t last_step);
  void record(const Metrics& metrics);
  /// Before a save, so that no checkpoint is ahead of the logs, and at the end.
  void sync() const;

  [[nodiscard]] Display& display() { return display_; }

 private:
  const TrainerOptions& options_;
  Group group_;
  Progress& progress_;
  std::optional<Journal> journal_;
  Display display_;
  // Since the last report.
  double counted_ = 0;
  std::chrono::duration<double> busy_{};
};

}  // namespace shardine::detail
