#include "engine/pass/forward_pass.h"

#include "compat/autograd.h"
#include "device/activity.h"

#include <algorithm>

namespace shardine::detail {
namespace {

struct ForwardReport {
  uint64_t entered_digest = 0;
  Edits replica_edits = {};
  bool has_inner_backward = false;

  static auto fields(auto& self) {
    return std::tie(self.entered_digest, self.replica_edits, self.has_inner_backward);
  }
};

}  // namespace

ForwardPass::ForwardPass(PassContext& context, const Unit& outermost)
    : Pass(context, Kind::kForward,
           {.operation = "forward",
            .topic = "the forward of unit '" + outermost.name + "'",
            .kind = Site::Kind::kForward},
           std::this_thread::get_id()) {
  add_to(Count::kForwards);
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

Buffers ForwardPass::before_opening(Unit& root, const ParameterList& parameters,
                                    Buffers&& buffers) {
  for (const auto& parameter : parameters) {
    parameter->check_values();
  }
  // What the user has cleared goes now, before this forward can add to it.
  show_stand_ins(hide_stand_ins(parameters));
  if (context().communicator.size() == 1) {
    return {};
  }
  const auto syncs = [](const auto& parameter) { return parameter->options().syncs_gradient; };
  return root.buffer_schedule.due(std::move(buffers), std::ranges::all_of(parameters, syncs));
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
    }
    if (has_graph && unsharded.tensor().requires_grad()) {
      edges_.push_back(add_edge_to_handle(unsharded.tensor(), parameter->binding().handle(),
                                          parameter->title()));
    }
  }
  for (const auto& unit : has_graph ? tree : Units()) {
    unit->history.trained_on = threads().origin();
  }
}

std::shared_ptr<Call> ForwardPass::enter(const std::shared_ptr<Unit>& unit, Refresh refresh) {
  const bool is_outermost = !std::exchange(has_outermost_, true);
  const bool may_pause =
      unit->modules > 1 && !is_outermost && !in_backward() &&
      std::ranges::none_of(running(), [&](const auto& other) { return other->unit == unit; });
  if (const auto paused = may_pause ? paused_.find(unit->history.number) : paused_.end();
      paused != paused_.end()) {
    entered_.append(unit->name).push_back('\n');
    move_to(*unit);
    resume(paused->second);
    paused_.erase(paused);
    return running().back();
  }
  open(unit, refresh);
  entered_.append(unit->name).push_back('\n');
  auto call =
      std::make_shared<Call>(unit, is_outermost ? Call::Kind::kOutermost : Call::Kind::kInner);
  call->runs_left = may_pause ? unit->modules : 1;
  call->begin = ++context().clock;
  for (const auto& parameter : call->parameters) {
    if (parameter->use().first < number()) {
      parameter->use().first = call->begin;
      if (!parameter->device().is_cpu() && c10::GradMode::is_enabled()) {
        accumulate_on_current_stream(parameter->unsharded().tensor());
      }
    }
  }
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
  } else if (shards || call.kind == Call::Kind::kOutermost) {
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
      close(ForwardReport{.entered_digest = hash_of(entered_),
                          .replica_edits = context().edits.inspect_replicas(shown_),
                          .has_inner_backward = has_inner_backward_});
  std::vector<Edits> replica_edits;
  for (ForwardReport& report : reports) {
    if (report.entered_digest != reports[0].entered_digest) {
      refuse_different_units();
    }
    replica_edits.push_back(std::move(report.replica_edits));
  }
  context().edits.refuse_differences(site(), replica_edits);
  return std::ranges::any_of(reports, &ForwardReport::has_inner_backward);
}

void ForwardPass::refuse_different_units() {
  Communicator& communicator = context().communicator;
  const Difference difference = first_difference(communicator.agree(site(), entered_));
  const auto entered = [](const std::string& name) {
    return name.empty() ? "entered no further unit" : "entered unit '" + name + "'";
  };
  communicator.refuse(error_text("forward", "ranks disagree in ", site().topic, ": where rank 0 ",
                                 entered(difference.first), ", rank ", difference.rank, " ",
                                 entered(difference.theirs),
                                 ". Every rank must run the same units in the same order; put a "
                                 "branch that differs by rank inside one unit."));
}

}  // namespace shardine::detail
