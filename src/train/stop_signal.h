#pragma once

#include <array>
#include <csignal>

namespace shardine::detail {

/// While it lives, SIGTERM and Ctrl-C are only noted. A second Ctrl-C ends the process.
class StopSignal {
 public:
  StopSignal();
  StopSignal(const StopSignal&) = delete;
  StopSignal& operator=(const StopSignal&) = delete;
  ~StopSignal();

  [[nodiscard]] static bool has_come();

 private:
  static constexpr std::array kSignals{SIGTERM, SIGINT};
  std::array<struct sigaction, kSignals.size()> previous_{};
};

}  // namespace shardine::detail
