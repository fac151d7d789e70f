#pragma once

// Note [Passes]
// One engine schedules all sharded models of a group, so a backward through two of them is one
// pass. A pass is an outermost forward, a backward, or an unshard or reshard outside both. Ranks
// meet at both of its ends; shards may be written at any other time. Recomputation, and
// autograd.grad inside a forward, belong to the pass around them.
//
// Note [The order of a backward]
// Autograd runs later nodes first. So once a backward reaches a call, every call that began after
// that one ended is through: its wholes can go, and its gradients are complete. Gradients are
// reduced in the reverse order of first use, which all ranks share. That order is only a forecast,
// made to save memory: whatever arrives after its turn is reduced when the backward ends.
//
// Most graphs tell more: when each gradient arrives. If all ranks foresee the same, gradients are
// reduced in that order, each as it arrives. It is then still in the cache, and so is its memory
// when autograd takes it for the next.
//
// Note [Lists of modules]
// A unit of N modules stays unsharded from the first of their forwards to the N-th, as in FSDP2, or
// until the pass ends. Those forwards are one call, which pauses between them, so each costs the
// same however long the list is. They are counted, and not told apart, since ranks agree only on
// the units that they enter. A recomputation borrows the parameters
// from the call that the backward holds, if there is one.

#include "comm/communicator.h"
#include "engine/route/exchange.h"
#include "engine/unit.h"

#include <shardine/group.h>

#include <c10/util/FunctionRef.h>

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

namespace shardine::detail {

class Engine : public std::enable_shared_from_this<Engine> {
 public:
  /// Lets a front end bring the parameters of a unit's tree up to date, before a pass opens it.
  /// It returns the buffers of that tree.
  using Refresh = c10::function_ref<Buffers()>;

  explicit Engine(Group group);
  /// The engine of a group. It lives as long as its units.
  static std::shared_ptr<Engine> of(const Group& group);
  [[nodiscard]] const Group& group() const { return group_; }

  /// A unit's forward begins. If this returns, `leave` or `leave_by_error` must follow.
  std::shared_ptr<Call> enter(const std::shared_ptr<Unit>& unit, Refresh refresh);
  /// It ends. An output that is a view of a whole is replaced by a copy.
  void leave(const std::shared_ptr<Call>& call, std::span<at::Tensor> outputs);
  void leave_by_error(const std::shared_ptr<Call>& call, std::string_view cause) noexcept;

  /// Holds the wholes of these units of `root`'s tree, until `reshard`, their next forward, or
  /// a backward that gives them gradients.
  /// Inside a forward, they stay until that forward ends.
  void unshard(const std::shared_ptr<Unit>& root, const Units& units, Refresh refresh);
  void reshard(const Units& units);
  /// Drops the gradients that these units have not reduced yet.
  static void discard_unreduced(const Units& units);
  /// Runs `action` while the handles show their reduced gradients alone.
  static void with_reduced_gradients(const ParameterList& parameters,
                                     c10::function_ref<void()> action);
  /// After a move: frees what these still hold on an accelerator that their shards are not on.
  static void free_memory(const ParameterList& parameters);

 private:
  enum class Pass : uint8_t { kNone, kForward, kBackward, kUnshard };
  enum class Pins : uint8_t { kNone, kNeeded, kUsed };
  using UnitsByNumber = std::map<uint64_t, std::weak_ptr<Unit>>;

  // engine.cpp
  void begin_pass(Pass pass, Site site);
  /// Runs a part of the pass's opening or closing. If it throws, the pass is over.
  void or_abort(c10::function_ref<void()> part);
  void abort_pass(std::string_view cause) noexcept;
  void end_pass();
  void open(const std::shared_ptr<Unit>& root, Refresh refresh);
  /// For a parameter that has just been adopted.
  void follow_gradients(const std::shared_ptr<Parameter>& parameter);
  /// The closing agreement, with the settling of edits. Returns each rank's `body`.
  std::vector<std::string> close(std::string_view body);
  void move_to(const Unit& unit);
  void hold(Call& call, const std::weak_ptr<Unit>& next);
  void release(Call& call);
  void collect_edits(const ParameterList& parameters, Watch how);
  /// Collective, once some rank has edited a whole. If all made the same edits, as a clamp or a
  /// mask does, they go into the shards, and the model ends as it would unsharded. Otherwise all
  /// throw, unless it is an embedding that has renormed the rows that it looked up.
  void settle_edits(ParameterList edited);

  // forward.cpp
  void begin_forward(const std::shared_ptr<Unit>& unit);
  void note_entry(Call& call);
  /// The paused call of this unit, if it has one, goes on.
  std::shared_ptr<Call> resume(const Unit& unit);
  void follow_outputs(const std::shared_ptr<Call>& call, std::span<at::Tensor> outputs);
  void pin(const Call& call);
  /// After its last forward: prepares for its backward.
  void finish(Call& call);
  /// Ends a forward. The call pauses if it waits for more, and else lets go of its parameters.
  void pop(const std::shared_ptr<Call>& call);
  void end_forward();
  /// Returns whether any rank has run a backward inside this forward.
  bool close_forward();

  // backward.cpp
  void begin_backward();
  void open_backward();
  void agree_on_order();
  void reach(const std::shared_ptr<Call>& call);
  /// The call that a recomputation of this unit borrows from, if any.
  std::shared_ptr<Call> lender_for(const Unit& unit);
  void collect_borrowers_edits(Call& call);
  void note_gradient(Parameter& parameter);
  /// Offers, in order, the gradients that were foreseen and have arrived, and those of parameters
  /// that were first used at `time` or later.
  void offer_complete(uint64_t time);
  void reduce_latecomers();
  void end_backward();
  void reshard_trained_units();

  Group group_;
  Communicator& communicator_;
  Registry registry_;
  Exchange exchange_;
  /// Autograd runs the nodes of an accelerator on a thread of their own.
  std::recursive_mutex mutex_;

  Pass pass_ = Pass::kNone;
  uint64_t passes_ = 0;
  uint64_t clock_ = 0;
  Site site_;
  uint64_t shared_errors_ = 0;  ///< the communicator's, when the pass began

  std::vector<std::shared_ptr<Call>> stack_;
  std::map<uint64_t, std::shared_ptr<Call>> paused_;  ///< by their unit's number
  std::string trace_;  ///< the units that this forward has entered, a line each
  /// All that this forward opened. Were a unit that is not running to show shards, a parent could
  /// write them while other ranks read.
  ParameterList shown_;
  std::vector<std::shared_ptr<void>> links_;  ///< see `add_edge_to_handle`
  bool has_inner_backward_ = false;
  std::string failed_place_;
  std::weak_ptr<Unit> last_entered_;
  std::weak_ptr<Unit> last_left_;

  ParameterList living_;                                ///< all that this backward may reach
  std::vector<std::shared_ptr<Call>> reached_;          ///< held for a backward
  std::vector<std::shared_ptr<Call>> held_throughout_;  ///< the kept units, in a backward
  UnitsByNumber kept_;                                  ///< not resharded after their forward
  UnitsByNumber unsharded_;
  std::deque<std::shared_ptr<Parameter>> to_reduce_;
  bool is_foreseen_ = false;
  Pins pins_ = Pins::kNone;
};

}  // namespace shardine::detail
