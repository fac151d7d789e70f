#include "checkpoint/reading/change_watch.h"

#include <algorithm>

namespace shardine::detail {

ChangeWatch::ChangeWatch(const Stages& stages, Path path, std::function<std::string()> signature)
    : stages_(stages), path_(std::move(path)), signature_(std::move(signature)) {}

void ChangeWatch::start() {
  at_start_ = stages_.run_on_first([&] {
    if (++tries_ > kMostReadTries) {
      throw Fault(path_.string(), " is replaced faster than it can be read");
    }
    return signature_();
  });
}

bool ChangeWatch::has_changed() const { return stages_.run_on_first(signature_) != at_start_; }

bool ChangeWatch::succeeds(c10::function_ref<void()> work) const {
  std::exception_ptr own;
  const std::vector<bool> has_failed = stages_.share([&] {
    try {
      work();
    } catch (const Fault&) {
      own = std::current_exception();
    }
    return own != nullptr;
  });
  if (std::ranges::count(has_failed, true) == 0) {
    return true;
  }
  if (!has_changed()) {
    stages_.run([&] {
      if (own) {
        std::rethrow_exception(own);
      }
    });
  }
  return false;
}

}  // namespace shardine::detail
