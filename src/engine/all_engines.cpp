// The engines of this process, one for each group.

#include "engine/engine.h"

#include <algorithm>
#include <map>

namespace shardine::detail {
namespace {

struct Engines {
  std::mutex mutex;
  std::map<const Communicator*, std::weak_ptr<Engine>> by_group;
};

Engines& all_engines() {
  static Engines engines;
  return engines;
}

std::vector<std::shared_ptr<Engine>> living_engines() {
  std::vector<std::shared_ptr<Engine>> living;
  const std::scoped_lock lock(all_engines().mutex);
  for (const auto& [group, entry] : all_engines().by_group) {
    if (auto engine = entry.lock()) {
      living.push_back(std::move(engine));
    }
  }
  return living;
}

}  // namespace

std::shared_ptr<Engine> Engine::of(const Group& group) {
  auto& [mutex, engines] = all_engines();
  const std::scoped_lock lock(mutex);
  std::erase_if(engines, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Engine>& entry = engines[&group.communicator()];
  std::shared_ptr<Engine> engine = entry.lock();
  if (!engine) {
    entry = engine = std::make_shared<Engine>(group);
  }
  return engine;
}

bool Engine::is_any_busy() { return std::ranges::any_of(living_engines(), &Engine::is_busy); }

void Engine::expect_backward(const BackwardGraph& graph) {
  for (const auto& engine : living_engines()) {
    engine->context_.calls.hook_entries(graph, &hook_for);
  }
}

}  // namespace shardine::detail
