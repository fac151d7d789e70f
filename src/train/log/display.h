#pragma once

#include <shardine/train/step.h>

#include <chrono>

namespace shardine::detail {

/// The last step of a fit that ends with a stream.
inline constexpr int64_t kUnknownSteps = INT64_MAX;

/// Progress on standard output: a bar that is redrawn on a terminal, else a line for each report.
class Display {
 public:
  explicit Display(bool is_shown);
  Display(const Display&) = delete;
  Display& operator=(const Display&) = delete;
  ~Display();

  void advance(int64_t step, int64_t steps);
  void report(int64_t step, int64_t steps, const Metrics& metrics, const std::string& more);
  /// These stay on a terminal too.
  void announce(int64_t step, int64_t steps, const Metrics& metrics);
  void say(const std::string& line);

 private:
  using Time = std::chrono::steady_clock::time_point;
  void draw(int64_t step, int64_t steps);

  bool is_shown_;
  bool is_terminal_;
  bool has_bar_ = false;
  std::string latest_;
  std::optional<std::pair<Time, int64_t>> first_;  ///< when which step ended
  Time drawn_at_;
};

}  // namespace shardine::detail
