#include "engine/pass/backward_walk.h"

#include "engine/pass/pass.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

namespace shardine::detail {

// Recomputations come between, so it is retained.
ParameterList BackwardWalk::next_in_backward(const Call& reached, const Call& innermost) {
  const auto& listed = reached.unit->controls.backward_prefetch;
  Units units;
  for (const auto& entry : listed.empty() ? std::vector{innermost.next_in_backward} : listed) {
    if (auto next = entry.lock(); next && next->engine == reached.unit->engine &&
                                  next->history.opened_in != 0 &&
                                  next->controls.unshards_in_backward) {
      units.push_back(std::move(next));
    }
  }
  ParameterList parameters = units.size() == 1 ? units[0]->parameters : parameters_of(units);
  pass_.context().weights.retain(parameters, Retention::kThisPass);
  return parameters;
}

// Autograd runs later nodes first, so every call that began after this one ended is done.
void BackwardWalk::release_later_than(const Call& call) {
  for (const auto& earlier : reached_) {
    if (earlier->begin > call.end) {
      inspect_borrowed(*earlier);
      pass_.release(*earlier);
    }
  }
  std::erase_if(reached_, [](const auto& earlier) { return !earlier->is_acquired; });
}

bool BackwardWalk::reach(const std::shared_ptr<Call>& call) {
  const bool creates_graph = c10::GradMode::is_enabled();
  if (call->is_acquired) {
    if (call->runs_left > 0 && creates_graph) {  // between two forwards of a list
      pass_.context().kept.keep_readable(*call);
    }
    return false;
  }
  // A weight that is tied to that of the call before stays in its modules, however many they are.
  for (const auto& parameter : call->parameters) {
    parameter->unsharded().show();
  }
  const auto hide = c10::make_scope_exit([&] {
    for (const auto& parameter : call->parameters) {
      parameter->unsharded().hide();
    }
  });
  release_later_than(*call);
  pass_.before_reaching(*call);
  // Calls that return the same tensor are reached from the inside out.
  std::shared_ptr<Call> innermost = call;
  for (const auto& other : reached_) {
    innermost = other->begin > innermost->begin ? other : innermost;
  }
  const ParameterList next = next_in_backward(*call, *innermost);
  const auto is_kept = [](const auto& parameter) { return parameter->unsharded().is_kept(); };
  if (!call->unit->controls.unshards_in_backward && !creates_graph &&
      !std::ranges::all_of(call->parameters, is_kept)) {
    Call without_weights(call->unit, call->kind, call);
    pass_.acquire(without_weights, next);
    return false;
  }
  pass_.acquire(*call, next);
  reached_.push_back(call);
  if (innermost != call) {
    pass_.move_to(*innermost->unit);
  }
  if (call->kind != Call::Kind::kRecomputation) {
    call->unit->history.call_in_backward = call;
  }
  if (creates_graph) {
    pass_.context().kept.keep_readable(*call);
  }
  pass_.after_reaching();
  return true;
}

void BackwardWalk::inspect_borrowed() {
  for (const auto& call : reached_) {
    inspect_borrowed(*call);
  }
}

void BackwardWalk::inspect_borrowed(const Call& call) {
  if (call.has_lent) {
    pass_.context().edits.inspect(call.parameters, Editor::kRecomputation);
  }
}

}  // namespace shardine::detail
