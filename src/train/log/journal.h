#pragma once

#include "checkpoint/files.h"
#include "train/log/chart.h"

#include <shardine/train/step.h>

#include <fstream>

namespace shardine::detail {

/// A run's metrics in its folder: metrics.csv, TensorBoard's events, and loss.svg.
class Journal {
 public:
  /// Goes on after that step. What an earlier run logged past it is dropped.
  Journal(Path folder, int64_t step);

  void add(int64_t step, int64_t epoch, const Metrics& metrics);
  void draw() const;

 private:
  void trim_table(int64_t step);
  void note(const std::string& name, int64_t step, double value);

  Path folder_;
  Path events_path_;
  std::ofstream table_;
  std::ofstream events_;
  Curves losses_;
};

}  // namespace shardine::detail
