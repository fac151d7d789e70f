#pragma once

// Note [Lists of modules]
// A unit of N modules stays unsharded from the first of their forwards to the N-th, as in FSDP2, or
// until the pass ends. Those forwards are one call, which pauses between them, so each costs the
// same however long the list is. They are counted, and not told apart, since ranks agree only on
// the units that they enter. A recomputation borrows the parameters from the call that the backward
// has acquired, if there is one.

#include "engine/edits/edit_guard.h"
#include "engine/unit.h"

#include <functional>
#include <memory>
#include <span>
#include <thread>
#include <unordered_set>

namespace shardine::detail {

/// One run of a unit's forward, or of all the modules of a list. The graph that it built keeps it
/// alive, so that a backward can acquire its parameters again.
struct Call {
  enum class Kind : uint8_t { kOutermost, kInner, kRecomputation, kLocal };

  Call(std::shared_ptr<Unit> called, Kind of_kind, std::shared_ptr<Call> borrows_from = nullptr)
      : unit(std::move(called)),
        kind(of_kind),
        lender(std::move(borrows_from)),
        parameters(lender ? ParameterList() : unit->parameters) {}

  [[nodiscard]] bool is_outermost() const {
    return kind == Kind::kOutermost || (kind == Kind::kLocal && thread != std::thread::id());
  }
  [[nodiscard]] Editor editor() const {
    return kind == Kind::kRecomputation ? Editor::kRecomputation : Editor::kForward;
  }

  /// Whether this tensor is a view of one of the unsharded parameters.
  bool shares_storage_with(const at::Tensor& tensor);

  /// Replaces those outputs by copies.
  void copy_views(std::span<at::Tensor> outputs);
  /// One of its forwards has ended with these outputs. See `before_backward_of`.
  void hook_outputs(std::span<const at::Tensor> outputs, uint64_t label,
                    const std::function<void()>& reached);

  /// Between two forwards of a list, its parameters are idle. `wake` ends that for those of the
  /// module that runs next, so that a forward costs no more in a longer list.
  void pause();
  void wake(const ParameterList& some);
  void wake_all();

  std::shared_ptr<Unit> unit;
  Kind kind;
  /// For a recomputation: the call that has acquired the unit's parameters for it.
  std::shared_ptr<Call> lender;
  /// The unit's at the time, and those of units that its forward has unsharded or used.
  ParameterList parameters;
  bool is_acquired = false;
  bool has_lent = false;  ///< since it was acquired

  // Its forward.
  std::thread::id thread = {};
  uint64_t begin = 0;  ///< on the engine's clock
  uint64_t end = 0;
  /// Autograd's sequence number when the running module began: nodes before it are not its own.
  uint64_t first_node = 0;
  uint64_t end_node = 0;  ///< and when it ended
  /// The forwards that it still waits for, the running one included.
  size_t runs_left = 1;

  // Its backward.
  bool ran_with_grad = false;
  bool has_backward = false;
  std::weak_ptr<Unit> next_in_backward;  ///< what to prefetch

 private:
  /// Of the first `listed_` parameters.
  std::unordered_set<const c10::StorageImpl*> storages_;
  size_t listed_ = 0;
  /// Of the first `ever_paused_` parameters, each is in one of these.
  std::unordered_multiset<Parameter*> asleep_;
  std::vector<Parameter*> awake_;
  size_t ever_paused_ = 0;
};

using Calls = std::vector<std::shared_ptr<Call>>;

}  // namespace shardine::detail
