#include "device/random_state.h"

#include <ATen/Context.h>

#include <mutex>

namespace shardine::detail {

RandomState::RandomState(at::Device device) {
  const auto note = [&](at::Generator generator) {
    const std::scoped_lock lock(generator.mutex());
    states_.emplace_back(generator, generator.get_state());
  };
  note(at::globalContext().defaultGenerator(at::kCPU));
  if (!device.is_cpu()) {
    note(at::globalContext().defaultGenerator(device));
  }
}

void RandomState::restore() const {
  for (auto [generator, state] : states_) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(state);
  }
}

}  // namespace shardine::detail
