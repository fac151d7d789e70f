#pragma once

// Note [Telling other data]
// A run notes a number for each tensor of some batches that it trains on: the first 16, and then
// the 32nd, the 64th and so on of the first epoch. So a new run reads nothing extra, and a resume
// reads a few dozen batches of any dataset. A tensor that differs from its note is other data,
// unless it also differs from one reading to the next: then it is augmented at random, and only the
// batch's other tensors count.

#include "train/feed.h"

namespace shardine::detail {

class Fingerprint {
 public:
  explicit Fingerprint(const Task& task) : task_(task) {}

  /// What notes rank 0's batch after `taken` samples, or nothing if that is not one to note.
  [[nodiscard]] OnBatch noter(const Split& split, int64_t epoch, int64_t taken);

  /// Whether the task still has the samples that were noted. It leaves torch's generators as they
  /// were.
  [[nodiscard]] bool matches() const;

  /// For a checkpoint. For each batch: its epoch, position and size, how many tensors it has, and
  /// the number of each.
  [[nodiscard]] std::vector<double>& numbers() { return numbers_; }

 private:
  const Task& task_;
  std::vector<double> numbers_;
};

}  // namespace shardine::detail
