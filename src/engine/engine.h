#pragma once

#include "engine/pass/local_forwards.h"
#include "engine/pass/pass.h"
#include "engine/pass/turns.h"
#include "engine/unit.h"

#include <shardine/group.h>

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <span>

namespace shardine::detail {

class BackwardPass;

/// Begins and ends passes, as a front end and autograd report what the program does. See Note
/// [Passes].
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  explicit Engine(Group group);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();
  /// The engine of a group. It lives as long as its units.
  static std::shared_ptr<Engine> of(const Group& group);
  [[nodiscard]] const Group& group() const { return group_; }

  /// Whether any engine is in a pass.
  static bool is_any_busy();
  /// Before a backward through this graph. See Note [Other ways into a call].
  static void expect_backward(const BackwardGraph& graph);
  [[nodiscard]] bool is_busy() const { return is_busy_; }

  /// A unit's forward begins. If this returns, `leave` must follow. After an exception in that or
  /// before it, `leave_by_error` must.
  std::shared_ptr<Call> enter(const std::shared_ptr<Unit>& unit, Refresh refresh);
  /// For a list: the module that is about to run has these parameters.
  void wake(Call& call, const ParameterList& parameters);
  /// An output that is a view of an unsharded parameter is replaced by a copy.
  void leave(const std::shared_ptr<Call>& call, std::span<at::Tensor> outputs);
  /// It does nothing if the call has ended.
  void leave_by_error(const std::shared_ptr<Call>& call, std::string_view cause) noexcept;
  /// An error has kept this rank from entering the unit. If that would have begun a pass, the other
  /// ranks raise in theirs.
  void fail_to_enter(const Unit& unit, std::string_view cause);

  /// Code outside the unit uses one of its weights. If a forward is running, this keeps the unit
  /// unsharded until that ends, and for its backward, and returns true.
  bool gather_on_demand(const std::shared_ptr<Unit>& unit, Refresh refresh);
  /// Keeps these units of `root`'s tree unsharded until `reshard`, their next collective forward,
  /// or a backward that gives them gradients. Inside a forward, they stay until that forward ends.
  void unshard(const std::shared_ptr<Unit>& root, const Units& units, Refresh refresh);
  /// Starts the unit's all-gather. Its next forward or `unshard` waits for that, and needs no
  /// other.
  void start_unshard(const std::shared_ptr<Unit>& unit, Refresh refresh);
  /// Also frees the copies that were retained for the next forward.
  void reshard(const Units& units);
  /// Collective: reduces the gradients that earlier backwards have left, where sync is on now.
  void finalize_backward();
  /// Makes the program's stream wait for what earlier passes have left on other streams. See
  /// `ParameterOptions::is_last_backward`.
  void await_streams();
  /// Collective, when a model has been sharded. If it is replicated, its first forward may be
  /// local, and so it is adopted now.
  void adopt_replicas(const std::shared_ptr<Unit>& root, Refresh refresh);
  /// Collective, after a load: a replicated model takes rank 0's buffers. See `ReplicaBuffers`.
  void level_buffers(const Unit& root);
  /// Before weights are saved: waits for an accelerator, and throws if a forward has lost an edit.
  void check_edits();
  [[nodiscard]] const std::vector<c10::Stream>& streams() { return context_.route.streams().own(); }

 private:
  using Lock = std::unique_lock<Turns>;
  static constexpr std::string_view kAutogradFailed = "autograd raised an error there.";

  /// Returns once there is no pass, or one that this thread belongs to. See Note [Threads].
  /// `origin` is for `PassThreads::admits`, and `to_run` for `Pass::invites`.
  Lock join(std::thread::id origin = {}, const Unit* to_run = nullptr);
  std::shared_ptr<Call> enter_collectively(const std::shared_ptr<Unit>& unit, Refresh refresh);
  void leave_locally(const std::shared_ptr<Call>& call);
  /// Before a call ends: ends or awaits those that have begun within it. Returns false if it is not
  /// running.
  bool end_inner_calls(const std::shared_ptr<Call>& call);
  void reshard_now(Units units);

  template <typename NewPass, typename... Arguments>
  NewPass& begin_pass(Arguments&&... arguments);
  /// Runs a part of the pass's opening or closing. If it throws, the pass fails.
  void or_fail(c10::function_ref<void()> part);
  void fail_pass(std::string_view cause) noexcept;
  void end_pass() noexcept;

  // What autograd reports.
  static std::function<void()> hook_for(const std::shared_ptr<Call>& call, std::thread::id origin);
  void follow_gradients(const std::shared_ptr<Parameter>& parameter);
  void reach(const std::shared_ptr<Call>& call, std::thread::id origin);
  void note_end_of(const std::shared_ptr<Call>& call, std::thread::id origin, uint64_t pass);
  void note_gradient(Parameter& parameter);
  void begin_backward(std::thread::id origin);
  void finish_backward(BackwardPass& backward);
  void run_empty_backward();

  Group group_;
  PassContext context_;
  std::unique_ptr<Pass> pass_;
  std::atomic<bool> is_busy_ = false;  ///< whether there is a pass, for threads without the lock
  LocalForwards local_{context_};
  Turns turns_;
};

template <typename NewPass, typename... Arguments>
NewPass& Engine::begin_pass(Arguments&&... arguments) {
  auto pass = std::make_unique<NewPass>(context_, std::forward<Arguments>(arguments)...);
  NewPass& begun = *pass;
  pass_ = std::move(pass);
  is_busy_ = true;
  return begun;
}

}  // namespace shardine::detail
