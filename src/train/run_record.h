#pragma once

#include "device/host_memory.h"

#include <shardine/shard.h>
#include <shardine/train/parity.h>

#include <chrono>
#include <map>

namespace shardine::detail {

/// For errors that advise another rate or other data.
constexpr const char* kResumeKeepsRate =
    "A resume keeps the saved rate and needs the same samples, so use another folder, or call "
    "set_lr in a callback's on_start.";

/// What one rank saw of one of the two runs that a parity check compares.
struct RunRecord {
  std::vector<std::string> names;
  /// By step, a checksum of each parameter.
  std::vector<std::vector<uint32_t>> checksums;
  std::vector<double> seconds;
  double peak_bytes = 0;
  /// At the end.
  std::vector<at::Tensor> weights;
};

/// Makes a record, from before the model is built.
class Recorder {
 public:
  /// Before the first step and after each: this rank's shards, sharded alike in both runs.
  void observe(const std::vector<std::pair<std::string, at::Tensor>>& rows);
  RunRecord finish();

 private:
  RunRecord record_;
  PeakMemory memory_;
  std::chrono::steady_clock::time_point resumed_at_;
};

/// Of one rank; and of all, from those of each. Throws if the runs took no step, or not as many.
Parity parity_of(const RunRecord& ddp, const RunRecord& sharded);
Parity parity_of(const std::vector<Parity>& ranks, const std::vector<std::string>& names);

}  // namespace shardine::detail
