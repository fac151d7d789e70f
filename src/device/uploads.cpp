#include "device/uploads.h"

#include <mutex>

namespace shardine::detail {
namespace {

struct Uploads {
  std::mutex mutex;
  std::vector<std::weak_ptr<c10::Event>> ends;

  static Uploads& of_process() {
    static Uploads uploads;
    return uploads;
  }
};

}  // namespace

void note_uploads(const Mark& end) {
  auto& [mutex, ends] = Uploads::of_process();
  const std::scoped_lock lock(mutex);
  std::erase_if(ends, [](const auto& each) { return each.expired(); });
  ends.push_back(end);
}

void await_uploads() {
  auto& [mutex, ends] = Uploads::of_process();
  const std::scoped_lock lock(mutex);
  for (const auto& each : std::exchange(ends, {})) {
    if (const Mark end = each.lock(); end && !end->query()) {
      Streams::wait_on_host(end);
    }
  }
}

}  // namespace shardine::detail
