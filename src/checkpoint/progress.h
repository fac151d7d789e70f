#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>

namespace shardine::detail {

/// Prints how far a long load or save has come, on stderr. A short one prints nothing.
/// `SHARDINE_PROGRESS_SECONDS` is the time between two lines, and 0 turns them off.
class ByteProgress {
 public:
  /// Only one rank should pass `is_shown`. `operation` is as for `error_text`.
  ByteProgress(std::string operation, int64_t total_bytes, bool is_shown);

  /// Any thread may call it.
  void advance(int64_t bytes);

 private:
  using Clock = std::chrono::steady_clock;

  std::string operation_;
  int64_t total_;
  std::chrono::duration<double> interval_;
  std::mutex mutex_;
  int64_t done_ = 0;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_ = start_;
};

}  // namespace shardine::detail
