#include "frontend/launch/crash_report.h"

#include "base/text.h"

#include <execinfo.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <tuple>

namespace shardine::detail {
namespace {

std::array<char, 512> crash_text{};  // NOLINT(*-non-const-global-variables)

void print_backtrace(int signal) {
  std::array<void*, 64> frames{};
  std::ignore =
      ::write(STDERR_FILENO, crash_text.data(), std::string_view(crash_text.data()).size());
  ::backtrace_symbols_fd(frames.data(), ::backtrace(frames.data(), frames.size()), STDERR_FILENO);
  std::ignore = std::raise(signal);
}

}  // namespace

void report_crashes(int rank) {
  struct sigaction action = {};
  if (::sigaction(SIGSEGV, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) {
    return;
  }
  error_text("launch", "rank ", rank, " has a segmentation fault. One cause is as<Block>() of a ",
             "module that unit() has wrapped, which is null: write as<shardine::Unit<Block>>(). ",
             "The backtrace, for addr2line:\n")
      .copy(crash_text.data(), crash_text.size() - 1);
  void* frame = nullptr;
  ::backtrace(&frame, 1);  // its first call loads a library, which a handler must not
  action.sa_handler = print_backtrace;
  action.sa_flags = static_cast<int>(SA_RESETHAND);
  ::sigaction(SIGSEGV, &action, nullptr);
}

}  // namespace shardine::detail
