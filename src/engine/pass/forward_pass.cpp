#include "engine/pass/forward_pass.h"

#include "compat/autograd.h"
#include "compat/leaves.h"
#include "device/activity.h"

#include <algorithm>

namespace shardine::detail {
namespace {

struct ForwardReport {
  uint64_t partly_sharded = 0;
  Edits replica_edits = {};
  bool has_inner_backward = false;

  static auto fields(auto& self) {
    return std::tie(self.partly_sharded, self.replica_edits, self.has_inner_backward);
  }
};

}  // namespace

ForwardPass::ForwardPass(PassContext& context, const Unit& outermost)
    : Pass(context, Kind::kForward,
           {.operation = "forward",
            .topic = "the forward of unit '" + outermost.name + "'",
            .kind = Site::Kind::kForward},
           std::this_thread::get_id()),
      is_of_part_(outermost.is_part()) {
  add_to(Count::kForwards);
  context.calls.forget_old_calls();
  if (is_of_part_) {
    std::ranges::copy_if(outermost.parameters, std::back_inserter(kept_before_),
                         [](const auto& each) { return each->unsharded().is_kept(); });
    context.weights.retain(kept_before_, Retention::kNextPass);
  }
  context.kept.begin_forward();
}

ForwardPass::~ForwardPass() {
  for (const auto& [number, call] : paused_) {
    call->runs_left = 0;
    release(*call);
  }
  for (const auto& parameter : shown_) {
    parameter->unsharded().expect_no_edit();
    parameter->unsharded().hide();
  }
}

Buffers ForwardPass::before_opening(const std::shared_ptr<Unit>& root,
                                    const ParameterList& parameters) {
  Buffers buffers = checked(root->list_buffers());
  for (const auto& parameter : parameters) {
    parameter->check_values();
  }
  // What the user has cleared goes now, before this forward can add to it.
  show_stand_ins(hide_stand_ins(parameters));
  return context().communicator.size() > 1 ? due_buffers(root, parameters, std::move(buffers))
                                           : Buffers();
}

Buffers ForwardPass::due_buffers(const std::shared_ptr<Unit>& root, const ParameterList& parameters,
                                 Buffers buffers) {
  const std::shared_ptr<Unit> owner = root->is_part() ? root->owners[0].lock() : nullptr;
  if (owner && owner->history.opened_in > root->history.opened_in) {
    root->buffer_schedule = owner->buffer_schedule;
    root->buffer_schedule.follows_ddp = false;  // a submodule's call passes DDP by
  }
  if (!c10::GradMode::is_enabled()) {
    context().buffers.note_evaluation(*root);
  } else if (root->is_replicated && !buffers.empty() && !parameters.empty()) {
    trained_replicas_.emplace_back(root, parameters[0]);
  }
  const auto syncs = [](const auto& parameter) { return parameter->options().syncs_gradient; };
  return root->buffer_schedule.due(std::move(buffers), std::ranges::all_of(parameters, syncs));
}

void ForwardPass::after_opening(const Units& tree, const ParameterList& parameters,
                                const ParameterList& /*added*/) {
  const bool has_graph = c10::GradMode::is_enabled();
  for (const auto& parameter : parameters) {
    UnshardedParameter& unsharded = shown_.emplace_back(parameter)->unsharded();
    unsharded.show();
    unsharded.expect_no_edit();
    if (has_graph) {
      parameter->use().thread = threads().origin();
      parameter->use().offered = is_of_part_ ? parameter->use().offered : number();
    }
    if (has_graph && unsharded.tensor().requires_grad()) {
      edges_.push_back(add_edge_to_handle(unsharded.tensor(), parameter->binding().handle(),
                                          parameter->title()));
    }
  }
  for (const auto& unit : has_graph ? tree : Units()) {
    unit->history.trained_on = threads().origin();
  }
  for (const auto& [root, parameter] : std::exchange(trained_replicas_, {})) {
    context().buffers.note_training(root, parameter->id());
  }
}

void ForwardPass::note_use(const ParameterList& parameters, uint64_t time) {
  const uint64_t since = is_of_part_ ? context().last_backward + 1 : number();
  for (const auto& parameter : parameters) {
    if (parameter->use().first < since) {
      parameter->use().first = time;
      if (!parameter->device().is_cpu() && c10::GradMode::is_enabled()) {
        accumulate_on_current_stream(parameter->unsharded().tensor());
      }
    }
  }
}

std::shared_ptr<Call> ForwardPass::enter(const std::shared_ptr<Unit>& unit, Refresh refresh) {
  const bool is_outermost = !std::exchange(has_outermost_, true);
  const bool may_pause =
      unit->modules > 1 && !is_outermost && !in_backward() &&
      std::ranges::none_of(running(), [&](const auto& other) { return other->unit == unit; });
  if (const auto paused = may_pause ? paused_.find(unit->history.number) : paused_.end();
      paused != paused_.end()) {
    move_to(*unit);
    resume(paused->second);
    paused_.erase(paused);
    return running().back();
  }
  open(unit, refresh);
  auto call =
      std::make_shared<Call>(unit, is_outermost ? Call::Kind::kOutermost : Call::Kind::kInner);
  unit->history.was_outermost = is_outermost;
  call->runs_left = may_pause ? unit->modules : 1;
  call->begin = ++context().clock;
  note_use(call->parameters, call->begin);
  if (const auto previous = std::exchange(last_entered_, unit).lock()) {
    previous->history.next_in_forward = unit;
  }
  start(call, next_in_forward(*unit));
  return call;
}

void ForwardPass::after_forward(Call& call) {
  if (call.kind == Call::Kind::kOutermost) {
    for (const auto& [number, paused] : paused_) {
      context().edits.inspect(paused->parameters, Editor::kForward);
      prepare_backward(*paused);
    }
    for (const auto& parameter : kept_before_) {
      parameter->unsharded().keep(Residency::kKeptForBackward);
    }
  }
  if (call.runs_left == 1) {
    prepare_backward(call);
  }
}

void ForwardPass::prepare_backward(Call& call) {
  if (!call.ran_with_grad) {
    return;
  }
  const std::optional<int> shards = call.unit->shards_after_forward;
  if (shards > 1) {
    context().weights.keep_partly_sharded(call.parameters, shards.value_or(1));
    for (const auto& parameter : call.parameters) {
      partly_sharded_ += hash_of(serialize(parameter->id()));
    }
  } else if (shards || (call.kind == Call::Kind::kOutermost && !is_of_part_)) {
    context().kept.keep_for_backward(call, call.thread != threads().origin());
  }
  if (call.has_backward) {
    call.next_in_backward = last_left_;
    last_left_ = call.unit->controls.unshards_in_backward ? call.unit : last_left_;
  }
}

void ForwardPass::stop(const std::shared_ptr<Call>& call) {
  if (call->runs_left > 0) {
    paused_.emplace(call->unit->history.number, call);
    call->pause();
  }
  Pass::stop(call);
  call->unit->history.last_end = call->end;
}

// Not every error ends the pass: a caller may catch it, as a checkpoint does to stop early.
void ForwardPass::leave_by_error(const std::shared_ptr<Call>& call) {
  if (failed_position_.empty()) {
    failed_position_ = "at unit '" + call->unit->name + "'";
  }
  Pass::leave_by_error(call);
  if (call->kind == Call::Kind::kOutermost) {
    move_to(failed_position_);
  }
}

void ForwardPass::note_gradient(Parameter& parameter) {
  Pass::note_gradient(parameter);
  has_inner_backward_ = true;
}

bool ForwardPass::finish() {
  for (const auto& parameter : shown_) {
    parameter->unsharded().follow_handle();  // the forward may have frozen it
  }
  std::vector<ForwardReport> reports =
      close(ForwardReport{.partly_sharded = partly_sharded_,
                          .replica_edits = context().edits.inspect_replicas(shown_),
                          .has_inner_backward = has_inner_backward_});
  std::vector<Edits> replica_edits;
  for (ForwardReport& report : reports) {
    if (report.partly_sharded != partly_sharded_) {
      context().route.drop_partial_shards();  // a rank that has skipped a unit has no part of it
    }
    replica_edits.push_back(std::move(report.replica_edits));
  }
  context().edits.refuse_differences(site(), replica_edits);
  return std::ranges::any_of(reports, &ForwardReport::has_inner_backward);
}

}  // namespace shardine::detail
