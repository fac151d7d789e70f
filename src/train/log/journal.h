#pragma once

#include "train/folder_claim.h"
#include "train/log/chart.h"
#include "train/log/log_file.h"
#include "train/log/table.h"

#include <shardine/train/step.h>

namespace shardine::detail {

/// A run's metrics in its folder: metrics.csv, TensorBoard's events, and loss.svg.
class Journal {
 public:
  /// Goes on after that step. What the run had logged past it is dropped. At step 0 it is a new
  /// run, and what an earlier one left is moved to a subfolder.
  Journal(const FolderClaim& claim, int64_t step);

  /// What it has moved or copied, for the user; or nothing.
  [[nodiscard]] const std::string& notice() const { return notice_; }

  void add(int64_t step, int64_t epoch, const Metrics& metrics);
  /// Puts all rows on the disk, and draws them.
  void sync() const;

 private:
  void start_events(int64_t step);
  void start_table();
  void resume_table(int64_t step);
  void note(const MetricRow& row);

  const FolderClaim& claim_;
  Path table_path_ = claim_.folder() / "metrics.csv";
  Path chart_path_ = claim_.folder() / "loss.svg";
  std::optional<LogFile> table_;
  std::optional<LogFile> events_;
  Curves losses_;
  std::string notice_;
};

}  // namespace shardine::detail
