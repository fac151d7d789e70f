#include "compat/autograd.h"
#include "device/activity.h"
#include "engine/edits/edits.h"
#include "engine/engine.h"

#include <algorithm>

namespace shardine::detail {

std::shared_ptr<Call> Engine::enter(const std::shared_ptr<Unit>& unit, Refresh refresh) {
  const std::scoped_lock lock(mutex_);
  if (pass_ == Pass::kBackward && stack_.empty() && !in_backward()) {
    abort_pass("autograd raised an error there.");  // its own thread has yet to say so
  }
  if (pass_ == Pass::kNone && in_backward()) {
    begin_backward();  // a checkpoint recomputes before any output of ours is reached
  }
  const bool may_pause =
      unit->modules > 1 && pass_ == Pass::kForward && !in_backward() &&
      std::ranges::none_of(stack_, [&](const auto& running) { return running->unit == unit; });
  if (auto resumed = may_pause ? resume(*unit) : nullptr) {
    return resumed;
  }
  const bool is_outermost = pass_ == Pass::kNone;
  std::shared_ptr<Call> call;
  const auto start = [&] {
    if (pass_ == Pass::kForward ? unit->opened_in != passes_ : unit->opened_in == 0) {
      open(unit, refresh);
    }
    call = std::make_shared<Call>(unit, lender_for(*unit));
    call->is_outermost = is_outermost;
    call->runs_left = may_pause ? unit->modules : 1;
    note_entry(*call);
    // A unit that this forward has not opened may be stale, or freed on another rank.
    const auto next = unit->next_in_forward.lock();
    hold(*call, next && next->opened_in == passes_ ? next : nullptr);
    const ActivityScope checking(Activity::kCheck, unit->name);
    exchange_.watch(call->parameters, call->watch());
    stack_.push_back(call);
  };
  if (is_outermost) {
    begin_forward(unit);
    or_abort(start);
  } else {
    start();
  }
  return call;
}

void Engine::begin_forward(const std::shared_ptr<Unit>& unit) {
  reshard(tree_of(unit));
  if (pins_ == Pins::kUsed) {
    pins_ = Pins::kNone;
    const ParameterList living = registry_.living();
    for (const auto& parameter : living) {
      parameter->unpin();
    }
    exchange_.may_free(living);
  }
  begin_pass(Pass::kForward,
             {"forward", "the forward of unit '" + unit->name + "'", {}, Site::Kind::kForward});
  add_to(Count::kForwards);
  trace_.clear();
  has_inner_backward_ = false;
  last_entered_.reset();
  last_left_.reset();
}

void Engine::note_entry(Call& call) {
  call.begin = ++clock_;
  call.first_node = next_node_number();
  call.is_recomputation = pass_ == Pass::kBackward;
  if (call.is_recomputation) {
    return;
  }
  trace_.append(call.unit->name).push_back('\n');
  if (const auto previous = last_entered_.lock()) {
    previous->next_in_forward = call.unit;
  }
  last_entered_ = call.unit;
  for (const auto& parameter : call.parameters) {
    if (std::exchange(parameter->last_pass, passes_) != passes_) {
      parameter->first_use = call.begin;
    }
  }
}

std::shared_ptr<Call> Engine::resume(const Unit& unit) {
  auto paused = paused_.extract(unit.number);
  if (paused.empty()) {
    return nullptr;
  }
  trace_.append(unit.name).push_back('\n');
  move_to(unit);
  paused.mapped()->first_node = next_node_number();
  return stack_.emplace_back(std::move(paused.mapped()));
}

void Engine::leave(const std::shared_ptr<Call>& call, std::span<at::Tensor> outputs) {
  const std::scoped_lock lock(mutex_);
  const ActivityScope checking(Activity::kCheck, call->unit->name);
  try {
    const bool is_last = call->runs_left == 1;
    if (is_last) {
      collect_edits(call->parameters, call->watch());
    }
    follow_outputs(call, outputs);
    if (call->is_outermost) {
      for (const auto& [number, paused] : paused_) {
        collect_edits(paused->parameters, paused->watch());
        finish(*paused);
      }
    }
    if (is_last) {
      finish(*call);
    }
  } catch (const std::exception& error) {
    leave_by_error(call, summary_of(error));
    throw;
  }
  --call->runs_left;
  pop(call);
  if (pass_ == Pass::kForward && stack_.empty()) {
    end_forward();
  }
}

void Engine::leave_by_error(const std::shared_ptr<Call>& call, std::string_view cause) noexcept {
  const std::scoped_lock lock(mutex_);
  // Not every error ends the pass: a caller may catch it, as a checkpoint does to stop early.
  if (failed_place_.empty()) {
    failed_place_ = "at unit '" + call->unit->name + "'";
  }
  // A list that has run before still has that forward's edits to collect.
  if (call->end == 0) {
    call->runs_left = 0;
  }
  pop(call);
  if (pass_ == Pass::kForward && stack_.empty()) {
    site_.position = failed_place_;
    abort_pass(cause);
  }
}

void Engine::pop(const std::shared_ptr<Call>& call) {
  std::erase(stack_, call);
  call->end = ++clock_;
  if (!call->is_recomputation) {
    call->unit->last_end = call->end;
  }
  if (call->runs_left == 0) {
    release(*call);
  } else {
    paused_.emplace(call->unit->number, call);
  }
  if (!stack_.empty()) {
    move_to(*stack_.back()->unit);
  }
}

void Engine::follow_outputs(const std::shared_ptr<Call>& call, std::span<at::Tensor> outputs) {
  const std::function<void()> reached = [call] { call->unit->engine->reach(call); };
  call->ran_with_grad = call->ran_with_grad || c10::GradMode::is_enabled();
  for (at::Tensor& output : outputs) {
    if (call->shares_storage_with(output)) {
      output = output.clone();
    }
    if (c10::GradMode::is_enabled() && has_hidden_graph(output)) {
      pin(*call);
    }
    if (before_backward_of(output, call->first_node, reached)) {
      call->has_backward = true;
    }
  }
}

void Engine::finish(Call& call) {
  if (call.is_recomputation || !call.ran_with_grad) {
    return;
  }
  const std::optional<int> shards = call.unit->shards_after_forward;
  if (shards > 1) {
    exchange_.keep_cut(call.parameters, shards.value_or(1));
  } else if (shards || call.is_outermost) {
    kept_[call.unit->number] = call.unit;
    for (const auto& parameter : call.parameters) {
      parameter->is_kept = true;
    }
  }
  if (call.has_backward) {
    call.next_in_backward = std::exchange(last_left_, call.unit);
  }
}

// For graphs whose nodes read the wholes and have no hook before them. The wholes stay until a
// forward follows a plain backward.
void Engine::pin(const Call& call) {
  pins_ = Pins::kNeeded;
  for (const auto& parameter : call.parameters) {
    parameter->pin();
  }
}

bool Engine::close_forward() {
  std::string aliases;
  for (const auto& parameter : shown_) {
    parameter->absorb_assignment();
    // No exchange looks at an alias, whose replicas an edit could part for good.
    if (parameter->is_alias() && !parameter->is_renormed && communicator_.size() > 1 &&
        (parameter->shows_an_edit() ||
         (parameter->spec().shape().empty() && parameter->device().is_cpu()))) {
      aliases += edit_line(*parameter);
    }
  }
  std::vector<std::string> traces;
  std::vector<std::string> replicas;
  bool has_gradients = false;
  for (const std::string& body :
       close(join_parts({trace_, aliases, has_inner_backward_ ? "1" : ""}))) {
    const std::vector<std::string> parts = split_parts(body);
    traces.push_back(parts[0]);
    replicas.push_back(parts[1]);
    has_gradients = has_gradients || !parts[2].empty();
  }
  if (const Difference difference = first_difference(traces); difference.rank != 0) {
    const auto entered = [](const std::string& name) {
      return name.empty() ? "entered no further unit" : "entered unit '" + name + "'";
    };
    communicator_.refuse(error_text("forward", "ranks disagree in ", site_.topic, ": where rank 0 ",
                                    entered(difference.first), ", rank ", difference.rank, " ",
                                    entered(difference.theirs),
                                    ". Every rank must run the same units in the same ",
                                    "order; put a branch that differs by rank inside one unit."));
  }
  refuse_different_edits(communicator_, site_, replicas);
  return has_gradients;
}

void Engine::end_forward() {
  bool has_gradients = false;
  or_abort([&] { has_gradients = close_forward(); });
  end_pass();
  if (has_gradients) {
    open_backward();
    end_backward();
  }
}

}  // namespace shardine::detail
