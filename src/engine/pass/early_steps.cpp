#include "engine/pass/early_steps.h"

#include "comm/step_count.h"

#include <algorithm>

namespace shardine::detail {
namespace {

[[noreturn]] void refuse_after_step(const Parameter& parameter, const char* what) {
  throw Error(error_text("backward", "step_in_backward has taken the gradient of ",
                         parameter.title(), " for complete, and then ", what,
                         ". That happens with ",
                         "a weight that two reentrant checkpoints share, or that is also used ",
                         "detached. Put it in a group without step_in_backward."));
}

}  // namespace

void EarlySteps::check_options(const ParameterList& parameters) {
  for (const auto& parameter : parameters) {
    if (!parameter->options().syncs_gradient && parameter->syncs() &&
        parameter->steps_in_backward()) {
      throw Error(error_text("backward", "step_in_backward cannot accumulate gradients under the ",
                             "strategy zero2, which reduces them in every backward. Use full or ",
                             "zero1."));
    }
  }
}

void EarlySteps::note_offer(Parameter& parameter) {
  if (parameter.gradient().has_unreduced() && !parameter.defers_all_reduce() &&
      parameter.steps_in_backward()) {
    waiting_.emplace_back(offers_, parameter.shared_from_this());
    offered_.insert(&parameter);
  }
  ++offers_;
}

void EarlySteps::check_read(const ParameterList& parameters) const {
  for (size_t index = 0; !offered_.empty() && index < parameters.size(); ++index) {
    if (offered_.contains(parameters[index].get())) {
      refuse_after_step(*parameters[index], "the backward needs that weight again");
    }
  }
}

void EarlySteps::deliver_summed() {
  bool has_waited = false;
  for (; !waiting_.empty() && route_.reducer().has_summed(waiting_.front().first);
       waiting_.pop_front()) {
    if (!std::exchange(has_waited, true)) {
      route_.await_reductions();
    }
    waiting_.front().second->deliver_gradient();
    stepped_.push_back(waiting_.front().second);
  }
}

void EarlySteps::check_no_late_gradient() const {
  for (const auto& parameter : stepped_) {
    if (parameter->gradient().has_reduced()) {
      refuse_after_step(*parameter, "more of it has come");
    }
  }
}

void EarlySteps::note_delivered(const std::shared_ptr<Parameter>& parameter) {
  if (parameter->steps_in_backward()) {
    stepped_.push_back(parameter);
  }
}

bool EarlySteps::was_offered(const Parameter& parameter) const {
  return offered_.contains(&parameter);
}

void EarlySteps::note_failure() const noexcept {
  try {
    if (!stepped_.empty()) {
      communicator_.steps().note_interrupted(stepped_[0]->storage().shard());
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it has no shard to spoil
  }
}

}  // namespace shardine::detail
