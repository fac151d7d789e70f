#pragma once

// Note [Passes]
// One engine schedules all sharded models of a group, so a backward through two of them is one
// pass. A pass is an outermost forward, a backward, or an unshard or reshard outside both. Ranks
// agree at both of its ends; shards may be written at any other time. Recomputation, and
// autograd.grad inside a forward, belong to the pass around them.
//
// A pass owns all that it has acquired or shown, and its destructor gives that back. So it leaves
// the model in the same state whether it closes or fails.

#include "comm/thread_guard.h"
#include "device/host_pool.h"
#include "engine/edits/edit_guard.h"
#include "engine/parameter/registry.h"
#include "engine/pass/backward_walk.h"
#include "engine/pass/call.h"
#include "engine/pass/call_log.h"
#include "engine/pass/kept_units.h"
#include "engine/pass/pass_threads.h"
#include "engine/pass/replica_buffers.h"
#include "engine/route/route.h"

#include <functional>
#include <span>

namespace shardine::detail {

/// What the passes of one engine share.
struct PassContext {
  explicit PassContext(Communicator& of_group) : communicator(of_group) {}

  Communicator& communicator;
  Registry registry;
  Route route{communicator, registry};
  WeightStore& weights = route.weights();
  EditGuard edits{communicator, registry, weights, route.streams()};
  KeptUnits kept{weights, registry};
  CallLog calls;
  ReplicaBuffers buffers;
  /// Once a pass computes on the CPU. After a forward with gradients it stays, for the loss.
  std::optional<HostPoolScope> pool;
  /// Orders passes and calls.
  uint64_t clock = 0;
  uint64_t last_backward = 0;  ///< when it began
  /// Runs for each parameter that a pass has adopted for the first time.
  std::function<void(const std::shared_ptr<Parameter>&)> on_new_parameter;
  /// For any thread, during a backward: makes its stream wait for the reductions so far.
  std::function<void()> await_reductions;
};

/// What all kinds of pass do: open trees of units, run calls, and close.
class Pass {
 public:
  enum class Kind : uint8_t { kForward, kBackward, kUnshard };

  Pass(const Pass&) = delete;
  Pass& operator=(const Pass&) = delete;
  virtual ~Pass();

  [[nodiscard]] Kind kind() const { return kind_; }
  /// When it began. No other pass of the engine has this number.
  [[nodiscard]] uint64_t number() const { return number_; }
  [[nodiscard]] const Site& site() const { return site_; }
  [[nodiscard]] PassThreads& threads() const { return *threads_; }
  [[nodiscard]] const Calls& running() const { return running_; }
  /// Whether any thread may run this unit as part of the pass.
  [[nodiscard]] virtual bool invites(const Unit& /*unit*/) const { return false; }
  /// Whether autograd has given up its backward. Its own threads may say so only later.
  [[nodiscard]] virtual bool is_abandoned() const { return false; }

  /// A unit's forward begins.
  virtual std::shared_ptr<Call> enter(const std::shared_ptr<Unit>& unit, Refresh refresh) = 0;
  /// It ends. A backward calls `reached` before it runs the nodes that made the outputs.
  void leave(const std::shared_ptr<Call>& call, std::span<at::Tensor> outputs,
             const std::function<void()>& reached);
  virtual void leave_by_error(const std::shared_ptr<Call>& call);

  [[nodiscard]] BackwardWalk& walk() { return walk_; }
  void release(Call& call);
  /// Autograd has added to the gradient of this unsharded parameter.
  virtual void note_gradient(Parameter& parameter);

  /// Keeps these units of `root`'s tree unsharded until this thread's innermost call ends.
  void unshard_for_call(const std::shared_ptr<Unit>& root, const Units& units, Refresh refresh);
  /// Starts the all-gather of a unit's parameters, and does not wait for it.
  void prefetch(const std::shared_ptr<Unit>& unit, Refresh refresh);
  /// Undoes the user's `unshard` of these units.
  void reshard(const Units& units);

  /// Tells the other ranks, unless they know. Only the destructor may follow.
  virtual void fail(std::string_view cause) noexcept;

 protected:
  Pass(PassContext& context, Kind kind, Site site, std::thread::id origin);

  [[nodiscard]] PassContext& context() const { return context_; }

  /// The opening agreement for a tree of units, unless `is_open` says that it is not needed.
  void open(const std::shared_ptr<Unit>& root, Refresh refresh);
  [[nodiscard]] bool is_open(const Unit& root) const;
  /// Whether the opening agreement of that pass serves this one.
  [[nodiscard]] virtual bool relies_on(uint64_t pass) const { return pass == number_; }
  /// Returns the buffers that must take rank 0's values.
  virtual Buffers before_opening(const std::shared_ptr<Unit>& /*root*/,
                                 const ParameterList& /*parameters*/) {
    return {};
  }
  virtual void after_opening(const Units& /*tree*/, const ParameterList& /*parameters*/,
                             const ParameterList& /*added*/) {}

  /// The pass is about to compute with these, at this time on the engine's clock.
  virtual void note_use(const ParameterList& /*parameters*/, uint64_t /*time*/) {}

  /// Opens `root`, and acquires these units of its tree for the user to read or edit.
  ParameterList acquire_for_user(const std::shared_ptr<Unit>& root, const Units& units,
                                 Refresh refresh);
  /// What to prefetch in a forward: the user's list, or else the likely next unit. A unit that this
  /// pass has not opened may be stale, or freed on another rank, and is left out.
  ParameterList next_in_forward(const Unit& unit);
  /// Acquires the call's parameters, and prefetches `next`.
  void acquire(Call& call, const ParameterList& next);
  /// The same, and the call is then running.
  void start(const std::shared_ptr<Call>& call, const ParameterList& next);
  /// For a call that is acquired already.
  void resume(const std::shared_ptr<Call>& call);
  /// After the outputs of one of a call's forwards have their hooks.
  virtual void after_forward(Call& /*call*/) {}
  /// A forward of this call has ended. It stays acquired if it waits for more.
  virtual void stop(const std::shared_ptr<Call>& call);

  /// Before the walk acquires a call, and after it has released the later ones.
  virtual void before_reaching(const Call& /*call*/) {}
  virtual void after_reaching() {}
  /// Releases the calls that are running, and those that a backward has reached.
  void release_all();

  /// Where in the pass this rank is, for errors on any rank.
  void move_to(const Unit& unit);
  void move_to(std::string position);

  /// The closing agreement, with the settling of edits. Returns each rank's `message`, or one if
  /// they are all the same.
  template <typename T>
  std::vector<T> close(const T& message) {
    return deserialize_each<T>(close_and_settle(serialize(message)));
  }
  void close() { close_and_settle({}); }

 private:
  friend class BackwardWalk;

  std::vector<std::string> close_and_settle(std::string message);

  PassContext& context_;
  Kind kind_;
  uint64_t number_;
  Site site_;
  uint64_t shared_errors_;  ///< the communicator's, when the pass began
  std::shared_ptr<PassThreads> threads_;
  Calls running_;  ///< from the outside in
  BackwardWalk walk_{*this};
};

}  // namespace shardine::detail
