#include "engine/engine.h"

#include "compat/autograd.h"
#include "device/activity.h"
#include "engine/pass/backward_pass.h"
#include "engine/pass/forward_pass.h"
#include "engine/pass/unshard_pass.h"

#include <algorithm>
#include <optional>

namespace shardine::detail {
namespace {

[[noreturn]] void refuse_long_wait() {
  throw Error(error_text(
      "group", "this thread has waited in vain for another to finish its forward or backward. ",
      "Threads take turns with sharded models, so none may wait for another inside a pass."));
}

/// Counts a gather on demand, and names it in a profiler's trace.
class OnDemandScope {
 public:
  explicit OnDemandScope(const Unit& unit)
      : subject_("on demand " + unit.name), scope_(Activity::kGather, subject_) {
    add_to(Count::kGathersOnDemand);
  }

 private:
  std::string subject_;
  ActivityScope scope_;
};

}  // namespace

Engine::Engine(Group group) : group_(std::move(group)), context_(group_.communicator()) {
  context_.on_new_parameter = [this](const auto& parameter) { follow_gradients(parameter); };
  context_.await_reductions = [this] {
    const Lock lock(turns_);
    context_.route.await_reductions();
  };
}

Engine::~Engine() { host_pool().trim(); }

void Engine::or_fail(c10::function_ref<void()> part) {
  try {
    part();
  } catch (...) {
    fail_pass(summary_of_current_exception());
    throw;
  }
}

void Engine::fail_pass(std::string_view cause) noexcept {
  if (pass_) {
    pass_->fail(cause);
    end_pass();
  }
}

void Engine::end_pass() noexcept {
  pass_.reset();
  is_busy_ = false;
  turns_.wake();
}

Engine::Lock Engine::join(std::thread::id origin, const Unit* to_run) {
  Lock lock(turns_, group_.timeout());
  if (!lock) {
    refuse_long_wait();
  }
  if (pass_ && pass_->is_abandoned()) {
    fail_pass(kAutogradFailed);
  }
  const auto belongs = [&] {
    return pass_ &&
           (pass_->threads().admits(origin) || (to_run != nullptr && pass_->invites(*to_run)));
  };
  // An accelerator has one autograd thread, which the running backward needs too.
  const auto cannot_wait = [&] {
    return group_.size() > 1 || (on_autograd_thread() && pass_->kind() == Pass::Kind::kBackward);
  };
  if (!turns_.await_turn(
          group_.timeout(), [&] { return belongs() || cannot_wait(); }, [&] { return !pass_; })) {
    refuse_long_wait();
  }
  if (pass_ && !belongs()) {
    throw Error(error_text(
        "group", "two threads of rank ", group_.rank(),
        " use sharded models at once: another is in ", pass_->site().topic,
        ". They cannot take turns on several ranks, nor with two backwards on an accelerator. Use ",
        "the models of a group from one thread at a time, or give this thread an unsharded copy."));
  }
  return lock;
}

std::shared_ptr<Call> Engine::enter(const std::shared_ptr<Unit>& unit, Refresh refresh) {
  const std::thread::id origin = unit->history.trained_on;
  Lock lock = join(origin, unit.get());
  while (local_.is_taken(*unit)) {
    if (!turns_.await(group_.timeout(), [&] { return !local_.is_taken(*unit); })) {
      refuse_long_wait();
    }
    lock.unlock();
    lock = join(origin, unit.get());
  }
  if (local_.covers(*unit)) {
    return std::make_shared<Call>(unit, Call::Kind::kLocal);
  }
  if (!pass_ && in_backward()) {
    begin_backward(origin);  // a checkpoint recomputes before any output of ours is reached
  }
  std::shared_ptr<Call> call = pass_ ? nullptr : local_.begin(unit, refresh);
  return call ? call : enter_collectively(unit, refresh);
}

std::shared_ptr<Call> Engine::enter_collectively(const std::shared_ptr<Unit>& unit,
                                                 Refresh refresh) {
  std::optional<OnDemandScope> on_demand;
  if (unit->is_part() && !unit->is_open_ended && !unit->parameters.empty()) {
    on_demand.emplace(*unit);
  }
  unit->awaits_unshard = false;
  if (pass_) {
    return pass_->enter(unit, refresh);
  }
  const Units tree = tree_of(unit);
  for (const auto& each : tree) {
    if (each->unsharded) {
      context_.weights.retain(*each->unsharded, Retention::kNextPass);
    }
  }
  reshard_now(tree);
  auto& forward = begin_pass<ForwardPass>(*unit);
  std::shared_ptr<Call> call;
  or_fail([&] { call = forward.enter(unit, refresh); });
  return call;
}

void Engine::wake(Call& call, const ParameterList& parameters) {
  const Lock lock(turns_);
  call.wake(parameters);
}

bool Engine::end_inner_calls(const std::shared_ptr<Call>& call) {
  const auto is_running = [&] { return pass_ && std::ranges::count(pass_->running(), call) > 0; };
  if (!is_running()) {
    return false;
  }
  // An interrupt may have kept the front end from ending them.
  const Calls inner(std::ranges::find(pass_->running(), call) + 1, pass_->running().end());
  for (const auto& each : inner) {
    if (each->thread == call->thread) {
      pass_->leave_by_error(each);
    }
  }
  if (call->kind == Call::Kind::kOutermost) {
    dynamic_cast<ForwardPass&>(*pass_).stop_inviting();
    turns_.await(group_.timeout(), [&] { return !pass_ || pass_->running().size() <= 1; });
  }
  return is_running();
}

void Engine::leave_locally(const std::shared_ptr<Call>& call) {
  turns_.wake();
  local_.end(call);
}

void Engine::leave(const std::shared_ptr<Call>& call, std::span<at::Tensor> outputs) {
  const Lock lock(turns_);
  if (call->kind == Call::Kind::kLocal) {
    local_.hook_outputs(call, outputs, hook_for(call, std::this_thread::get_id()));
    leave_locally(call);
    return;
  }
  if (!end_inner_calls(call)) {
    throw Error(error_text("forward", "unit '", call->unit->name, "' was still running on this ",
                           "thread when its pass ended on another. Let a forward wait for the ",
                           "threads that it starts."));
  }
  pass_->leave(call, outputs, hook_for(call, pass_->threads().origin()));
  turns_.wake();
  if (call->kind != Call::Kind::kOutermost) {
    return;
  }
  bool has_gradients = false;
  or_fail([&] { has_gradients = dynamic_cast<ForwardPass&>(*pass_).finish(); });
  end_pass();
  if (has_gradients) {  // of a backward inside the forward
    run_empty_backward();
  }
}

void Engine::leave_by_error(const std::shared_ptr<Call>& call, std::string_view cause) noexcept {
  const Lock lock(turns_);
  if (call->kind == Call::Kind::kLocal) {
    try {
      leave_locally(call);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // An edit of the failed forward is lost, as in a pass.
    }
  } else if (end_inner_calls(call)) {
    pass_->leave_by_error(call);
    turns_.wake();
    if (call->kind == Call::Kind::kOutermost) {
      fail_pass(cause);
    }
  }
}

void Engine::fail_to_enter(const Unit& unit, std::string_view cause) {
  const Lock lock(turns_);
  const bool may_be_local = local_.covers(unit) || (!c10::GradMode::is_enabled() &&
                                                    (unit.is_replicated || unit.unsharded));
  if (!pass_ && !in_backward() && !may_be_local && group_.size() > 1) {
    begin_pass<ForwardPass>(unit);
    fail_pass(cause);
  }
}

bool Engine::gather_on_demand(const std::shared_ptr<Unit>& unit, Refresh refresh) {
  const Lock lock = join({}, unit.get());
  if (!pass_ || pass_->running().empty()) {
    return false;
  }
  const OnDemandScope on_demand(*unit);
  pass_->unshard_for_call(unit, {unit}, refresh);
  return true;
}

void Engine::unshard(const std::shared_ptr<Unit>& root, const Units& units, Refresh refresh) {
  const Lock lock = join();
  if (local_.covers(*root)) {
    return;
  }
  root->awaits_unshard = false;
  if (pass_) {
    pass_->unshard_for_call(root, units, refresh);
    return;
  }
  reshard_now(units);  // their shards may have been written since
  auto& pass = begin_pass<UnshardPass>("unshard", *root);
  or_fail([&] { pass.unshard(root, units, refresh); });
  end_pass();
}

void Engine::start_unshard(const std::shared_ptr<Unit>& unit, Refresh refresh) {
  const Lock lock = join();
  if (pass_) {
    pass_->prefetch(unit, refresh);
  } else if (!unit->unsharded && !local_.covers(*unit)) {
    auto& pass = begin_pass<UnshardPass>("unshard", *unit);
    or_fail([&] { pass.prefetch_and_close(unit, refresh); });
    end_pass();
  }
  unit->awaits_unshard = true;
}

void Engine::reshard(const Units& units) {
  const auto is_retained = [](const auto& parameter) {
    const StoreEntry* entry = parameter->storage().entry();
    return entry != nullptr && entry->retention == Retention::kNextPass;
  };
  // Every state dict comes here, from any thread, and mostly there is nothing to do.
  if (std::ranges::none_of(units, [&](const auto& unit) {
        return unit->unsharded || std::ranges::any_of(unit->parameters, is_retained);
      })) {
    return;
  }
  const Lock lock = join();
  if (local_.covers(*units.front())) {
    return;
  }
  for (const auto& unit : units) {
    unit->awaits_unshard = false;
    context_.weights.retain(unit->parameters, Retention::kNone);
  }
  reshard_now(units);
  if (!pass_) {
    context_.weights.end_pass();
  }
}

void Engine::await_streams() {
  const Lock lock(turns_);
  if (!pass_) {
    context_.route.await_streams();
    context_.edits.late().await_reads();
  }
}

void Engine::adopt_replicas(const std::shared_ptr<Unit>& root, Refresh refresh) {
  const Lock lock = join();
  if (!root->is_replicated || group_.size() == 1 || pass_) {
    return;
  }
  auto& pass = begin_pass<UnshardPass>("shard", *root);
  or_fail([&] { pass.open_and_close(root, refresh); });
  end_pass();
  for (const auto& parameter : parameters_of(tree_of(root))) {
    parameter->use().may_differ = true;  // ranks may go on to initialize it at random
  }
}

void Engine::level_buffers(const Unit& root) {
  if (root.is_replicated && group_.size() > 1) {
    const Site site{"load", "the broadcast of loaded buffers", {}, Site::Kind::kIndependent};
    const ThreadGuard::Turn turn(context_.communicator.threads(), site);
    const Buffers due = root.buffer_schedule.due_after_backward(root.list_buffers());
    take_rank_0s_buffers(context_.communicator, site, due,
                         context_.communicator.compare(site, report_on(due)));
  }
}

void Engine::check_edits() {
  const Lock lock(turns_);
  if (!pass_) {
    context_.edits.late().refuse_alone();
  }
}

void Engine::reshard_now(Units units) {
  std::erase_if(units, [](const auto& unit) { return !unit->unsharded; });
  if (units.empty()) {
    return;
  }
  if (pass_) {
    pass_->reshard(units);
    return;
  }
  auto& pass = begin_pass<UnshardPass>("reshard", *units.front());
  or_fail([&] { pass.reshard_and_close(units); });
  end_pass();
}

}  // namespace shardine::detail
