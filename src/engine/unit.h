#pragma once

#include "engine/buffers.h"
#include "engine/parameter/parameter.h"

#include <c10/util/FunctionRef.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

namespace shardine::detail {

class Engine;
struct Call;
struct Unit;

/// What passes remember of a unit. Times are on the engine's clock.
struct UnitHistory {
  uint64_t number = 0;     ///< orders units alike on all ranks; 0 until it is first opened
  uint64_t opened_in = 0;  ///< when the last pass began whose opening covered it
  uint64_t last_end = 0;   ///< when its latest forward ended
  /// When the first forward began that keeps it for the next backward; 0 if that ran on an inner
  /// thread, whose nodes autograd orders apart from the others.
  uint64_t kept_since = 0;
  bool was_outermost = false;                 ///< in its latest forward
  std::thread::id trained_on = {};            ///< the thread of its latest forward with gradients
  std::weak_ptr<Unit> next_in_forward = {};   ///< what to prefetch
  std::weak_ptr<Call> call_in_backward = {};  ///< the latest that a backward has acquired
};

/// FSDP2's controls of when a unit is all-gathered and freed.
struct UnitControls {
  /// If not empty, these are prefetched in the place of the unit that is likely to come next.
  std::vector<std::weak_ptr<Unit>> forward_prefetch = {};
  std::vector<std::weak_ptr<Unit>> backward_prefetch = {};
  bool reshards_after_backward = true;
  bool unshards_in_backward = true;
};

/// Parameters that are all-gathered, reduced and released together. A tied one is in several units.
///
/// A *part* is a unit that a front end makes for a use of weights outside their unit's forward: a
/// submodule's call, or one operation. It has some parameters and children of other units.
struct Unit {
  std::shared_ptr<Engine> engine;
  std::string name;
  ParameterList parameters = {};
  std::vector<std::shared_ptr<Unit>> children = {};
  /// False for a copy of a model, until its first refresh has listed those two.
  bool is_listed = true;
  /// For a part: the units that it is taken from.
  std::vector<std::weak_ptr<Unit>> owners = {};
  /// Its calls differ in length, as those of `generate` do, so they follow no schedule.
  bool is_open_ended = false;
  /// Every rank has all of its values, so a forward without gradients may need no other rank.
  bool is_replicated = false;
  /// Its front end keeps only the inputs of a forward, and runs that again in the backward.
  bool recomputes = false;
  /// More than one for `fully_shard([...])`. See Note [Lists of modules].
  size_t modules = 1;
  /// See `Policy::shards_after_forward`.
  std::optional<int> shards_after_forward = {};
  /// For the C++ front end, which casts a unit's arguments and results.
  MixedPrecisionPolicy precision = {};
  /// Lists the buffers of its tree. In C++ only the root has this.
  std::function<Buffers()> buffers = {};
  /// For the root in C++: throws if its module has a parameter that is not sharded.
  std::function<void()> check_module = [] {};
  BufferSchedule buffer_schedule = {};
  UnitControls controls = {};
  UnitHistory history = {};
  /// What the user's `unshard` has acquired.
  std::optional<ParameterList> unsharded = {};
  /// An asynchronous `unshard` has begun, and no forward or `reshard` has come since.
  bool awaits_unshard = false;

  [[nodiscard]] bool is_part() const { return !owners.empty(); }
  [[nodiscard]] Buffers list_buffers() const { return buffers ? buffers() : Buffers(); }
};

using Units = std::vector<std::shared_ptr<Unit>>;

/// Lets a front end bring the parameters of a unit's tree up to date, before a pass opens it.
/// Before a local forward it must do without the other ranks.
using Refresh = c10::function_ref<void(bool is_local)>;

/// Of its name and its controls. It is the same on all ranks that use the unit alike.
uint64_t digest_of(const Unit& unit);

/// A unit and all below it, each once, parents first.
Units tree_of(const std::shared_ptr<Unit>& root);
/// The parameters of these units, each once.
ParameterList parameters_of(const Units& units);

/// Drops the gradients that the units of this tree have not reduced yet.
void discard_unreduced(const std::shared_ptr<Unit>& root);

}  // namespace shardine::detail
