#pragma once

#include "engine/buffers.h"
#include "engine/edits.h"
#include "engine/parameter.h"

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace shardine::detail {

class Engine;

/// Parameters that are gathered, reduced and released together. A tied one is in several units.
struct Unit {
  std::shared_ptr<Engine> engine;
  std::string name;
  Parameters parameters = {};
  std::vector<std::shared_ptr<Unit>> children = {};
  /// See `Policy::shards_after_forward`.
  std::optional<int> shards_after_forward = {};
  /// For the C++ front end, which casts a unit's arguments and results.
  MixedPrecisionPolicy precision = {};
  /// Likewise: lists the buffers of the model whose root this is.
  std::function<Buffers()> buffers = {};
  BufferSchedule buffer_schedule = {};

  // The engine's notes.
  std::optional<Parameters> unsharded = {};  ///< what is held at the user's request
  uint64_t opened_in = 0;                    ///< the last pass whose opening covered it
  uint64_t last_end = 0;                     ///< when its latest forward ended
  std::weak_ptr<Unit> next_in_forward = {};
};

using Units = std::vector<std::shared_ptr<Unit>>;

/// A unit and all below it, each once, parents first.
Units tree_of(const std::shared_ptr<Unit>& root);
/// The parameters of these units, each once.
Parameters parameters_of(const Units& units);

/// One run of a unit's forward. The graph that it built keeps it alive.
struct Call {
  explicit Call(std::shared_ptr<Unit> called)
      : unit(std::move(called)), parameters(unit->parameters) {}

  [[nodiscard]] Watch watch() const {
    return is_recomputation ? Watch::kRecomputation : Watch::kForward;
  }

  std::shared_ptr<Unit> unit;
  /// The unit's at the time, and those of units that its forward unsharded.
  Parameters parameters;
  /// On the engine's clock.
  uint64_t begin = 0;
  uint64_t end = 0;
  /// Autograd's sequence number at `begin`: nodes before it are not this call's.
  uint64_t first_node = 0;
  std::weak_ptr<Unit> next_in_backward;
  bool is_outermost = false;
  bool is_recomputation = false;
  bool is_held = false;
};

}  // namespace shardine::detail
