#include "train/stop_signal.h"

#include <atomic>
#include <ctime>
#include <tuple>

namespace shardine::detail {
namespace {

std::atomic<time_t> signalled_at = 0;

void note_signal(int signal) {
  const time_t now = ::time(nullptr);
  // One Ctrl-C arrives twice: from the terminal, and from the launcher.
  if (time_t first = 0;
      !signalled_at.compare_exchange_strong(first, now) && signal == SIGINT && now > first + 1) {
    std::ignore = std::signal(SIGINT, SIG_DFL);
    std::ignore = std::raise(SIGINT);
  }
}

}  // namespace

StopSignal::StopSignal() {
  signalled_at = 0;
  struct sigaction action{};
  action.sa_handler = note_signal;
  action.sa_flags = SA_RESTART;
  for (size_t i = 0; i < kSignals.size(); ++i) {
    ::sigaction(kSignals[i], nullptr, &previous_[i]);
    if (previous_[i].sa_handler != SIG_IGN) {
      ::sigaction(kSignals[i], &action, nullptr);
    }
  }
}

StopSignal::~StopSignal() {
  for (size_t i = 0; i < kSignals.size(); ++i) {
    ::sigaction(kSignals[i], &previous_[i], nullptr);
  }
}

bool StopSignal::has_come() { return signalled_at != 0; }

}  // namespace shardine::detail
