#include "frontend/pick_accelerator.h"

#include "base/environment.h"
#include "comm/communicator.h"
#include "compat/accelerator.h"
#include "device/streams.h"
#include "frontend/model_outline.h"

#include <algorithm>

namespace shardine::detail {
namespace {

enum class Choice : uint8_t { kNoAccelerator, kNotMade, kMade };

Choice follow_program(c10::Device wanted, std::span<const c10::Device> hints) {
  const c10::Device current = resolve_device(wanted);
  if (wanted.is_cpu()) {
    return Choice::kNoAccelerator;
  }
  if (wanted.has_index() || current.index() != 0) {
    return Choice::kMade;
  }
  const auto hint = std::ranges::find_if(hints, [&](c10::Device device) {
    return device.type() == wanted.type() && device.index() > 0;
  });
  if (hint != hints.end()) {
    set_current_device(*hint);
    return Choice::kMade;
  }
  // That variable is for ranks that share a device on purpose.
  return environment("SHARDINE_THROUGH_HOST").value_or("0") != "0" ? Choice::kMade
                                                                   : Choice::kNotMade;
}

}  // namespace

void pick_accelerator(const Group& group, c10::Device wanted, std::span<const c10::Device> hints) {
  Communicator& communicator = group.communicator();
  Choice own{};
  communicator.prepare(sharding_site(), [&] { own = follow_program(wanted, hints); });
  if (communicator.has_picked_accelerators || !communicator.has_peers()) {
    return;
  }
  const std::vector<Choice> choices = communicator.compare(sharding_site(), own);
  communicator.has_picked_accelerators = std::ranges::count(choices, Choice::kNoAccelerator) == 0;
  if (std::ranges::count(choices, Choice::kNotMade) == std::ssize(choices)) {
    // A launcher may have shown each rank only its own device.
    const int index = group.local_rank() % device_count(wanted.type());
    set_current_device({wanted.type(), static_cast<c10::DeviceIndex>(index)});
  }
}

}  // namespace shardine::detail
