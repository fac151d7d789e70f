#pragma once

#include "engine/buffers.h"
#include "engine/edits/edits.h"
#include "engine/parameter/parameter.h"

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

namespace shardine::detail {

class Engine;
struct Call;

/// Parameters that are gathered, reduced and released together. A tied one is in several units.
struct Unit {
  std::shared_ptr<Engine> engine;
  std::string name;
  ParameterList parameters = {};
  std::vector<std::shared_ptr<Unit>> children = {};
  /// More than one for `fully_shard([...])`. See Note [Lists of modules].
  size_t modules = 1;
  /// See `Policy::shards_after_forward`.
  std::optional<int> shards_after_forward = {};
  /// For the C++ front end, which casts a unit's arguments and results.
  MixedPrecisionPolicy precision = {};
  /// Likewise: lists the buffers of the model whose root this is.
  std::function<Buffers()> buffers = {};
  BufferSchedule buffer_schedule = {};

  // The engine's notes.
  std::optional<ParameterList> unsharded = {};  ///< what is held at the user's request
  uint64_t number = 0;     ///< orders units alike on all ranks; 0 until it is first opened
  uint64_t opened_in = 0;  ///< the last pass whose opening covered it
  uint64_t last_end = 0;   ///< when its latest forward ended
  std::weak_ptr<Unit> next_in_forward = {};
  std::weak_ptr<Call> held_in_backward = {};  ///< the latest such call
};

using Units = std::vector<std::shared_ptr<Unit>>;

/// A unit and all below it, each once, parents first.
Units tree_of(const std::shared_ptr<Unit>& root);
/// The parameters of these units, each once.
ParameterList parameters_of(const Units& units);

/// One run of a unit's forward, or of all the modules of a list. The graph that it built keeps it
/// alive.
struct Call {
  explicit Call(std::shared_ptr<Unit> called, std::shared_ptr<Call> borrows_from = nullptr)
      : unit(std::move(called)),
        lender(std::move(borrows_from)),
        parameters(lender ? ParameterList() : unit->parameters) {}

  [[nodiscard]] Watch watch() const {
    return is_recomputation ? Watch::kRecomputation : Watch::kForward;
  }

  /// Whether this tensor is a view of one of the unsharded parameters.
  bool shares_storage_with(const at::Tensor& tensor);

  std::shared_ptr<Unit> unit;
  /// For a recomputation: the call that holds the unit's parameters in its place.
  std::shared_ptr<Call> lender;
  /// The unit's at the time, and those of units that its forward unsharded.
  ParameterList parameters;
  /// On the engine's clock.
  uint64_t begin = 0;
  uint64_t end = 0;
  /// Autograd's sequence number when the running module began: nodes before it are not its own.
  uint64_t first_node = 0;
  std::weak_ptr<Unit> next_in_backward;
  /// The forwards that it still waits for, the running one included.
  size_t runs_left = 1;
  bool ran_with_grad = false;
  bool has_backward = false;
  bool is_outermost = false;
  bool is_recomputation = false;
  bool is_held = false;
  bool has_lent = false;  ///< since it was held

 private:
  /// Of the first `listed_` parameters.
  std::unordered_set<const c10::StorageImpl*> storages_;
  size_t listed_ = 0;
};

}  // namespace shardine::detail
