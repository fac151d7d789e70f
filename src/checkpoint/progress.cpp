#include "checkpoint/progress.h"

#include "base/environment.h"
#include "base/text.h"

#include <shardine/error.h>

#include <algorithm>
#include <iomanip>
#include <iostream>

namespace shardine::detail {
namespace {

double seconds_between_lines() {
  const std::string text = environment("SHARDINE_PROGRESS_SECONDS").value_or("10");
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (*end != '\0' || !(seconds >= 0)) {
    throw Error(error_text("checkpoint", "SHARDINE_PROGRESS_SECONDS must be a number of seconds, ",
                           "or 0 for no progress lines, got '", text, "'."));
  }
  return seconds;
}

}  // namespace

ByteProgress::ByteProgress(std::string operation, int64_t total_bytes, bool is_shown)
    : operation_(std::move(operation)),
      total_(total_bytes),
      interval_(is_shown ? seconds_between_lines() : 0) {}

void ByteProgress::advance(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  done_ = std::min(done_ + bytes, total_);
  const Clock::time_point now = Clock::now();
  if (interval_.count() > 0 && total_ > 0 && now - last_ >= interval_) {
    last_ = now;
    std::cerr << error_text(operation_, 100 * done_ / total_, "% of ", std::fixed,
                            std::setprecision(1), static_cast<double>(total_) / 1e6,
                            " MB on this rank, after ", (now - start_) / std::chrono::seconds(1),
                            " s\n");
  }
}

}  // namespace shardine::detail
