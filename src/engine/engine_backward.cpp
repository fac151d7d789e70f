// What the engine does when autograd reports.

#include "compat/autograd.h"
#include "compat/leaves.h"
#include "device/activity.h"
#include "engine/engine.h"
#include "engine/pass/backward_pass.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

namespace shardine::detail {

std::function<void()> Engine::hook_for(const std::shared_ptr<Call>& call, std::thread::id origin) {
  return [call, origin] { call->unit->engine->reach(call, origin); };
}

void Engine::follow_gradients(const std::shared_ptr<Parameter>& parameter) {
  after_gradient_of(parameter->unsharded().tensor(),
                    [weak = weak_from_this(), of = std::weak_ptr(parameter)] {
                      const auto self = weak.lock();
                      if (const auto arrived = of.lock(); self && arrived) {
                        self->note_gradient(*arrived);
                      }
                    });
  parameter->gradient().before_gradient_of_handle([weak = weak_from_this()] {
    if (const auto self = weak.lock()) {
      const Lock lock = self->join();
      if (!self->pass_) {
        self->begin_backward({});
      }
    }
  });
}

void Engine::reach(const std::shared_ptr<Call>& call, std::thread::id origin) {
  const Lock lock = join(origin);
  if (!pass_) {
    begin_backward(origin);
  }
  if (!pass_->walk().reach(call)) {
    return;
  }
  if (auto* backward = dynamic_cast<BackwardPass*>(pass_.get());
      backward != nullptr && backward->awaits_end_of(*call)) {
    after_nodes(call->first_node, call->end_node, [call, origin, number = backward->number()] {
      call->unit->engine->note_end_of(call, origin, number);
    });
  }
  if (call->kind == Call::Kind::kRecomputation) {
    // A reentrant checkpoint runs a backward of its own, whose calls are later than all others.
    const auto release = [self = shared_from_this(), call] {
      const Lock later_lock(self->turns_);
      if (self->pass_) {
        self->pass_->release(*call);
      }
    };
    at_end_of_backward(release, nullptr);
  }
}

void Engine::note_end_of(const std::shared_ptr<Call>& call, std::thread::id origin, uint64_t pass) {
  const Lock lock = join(origin);
  if (pass_ && pass_->number() == pass) {
    dynamic_cast<BackwardPass&>(*pass_).note_end_of(call);
  }
}

void Engine::note_gradient(Parameter& parameter) {
  const Lock lock = join();
  parameter.gradient().note_arrival();
  if (!pass_) {
    // A backward usually begins at an output, but this one has come another way.
    hide_stand_ins({parameter.shared_from_this()}, /*has_grown=*/true);
    begin_backward({});
  }
  pass_->note_gradient(parameter);
}

void Engine::begin_backward(std::thread::id origin) {
  if (!c10::GradMode::is_enabled()) {
    context_.kept.begin_plain_backward();
  }
  auto& backward = begin_pass<BackwardPass>(origin);
  const auto unless_ended = [&](auto action) {
    return [self = shared_from_this(), number = backward.number(), action] {
      const Lock lock(self->turns_);
      if (self->pass_ && self->pass_->number() == number) {
        action(*self);
      }
    };
  };
  or_fail([&] {
    backward.begin();
    at_end_of_backward(unless_ended([&backward](Engine& self) { self.finish_backward(backward); }),
                       unless_ended([](Engine& self) { self.fail_pass(kAutogradFailed); }));
  });
}

void Engine::run_empty_backward() {
  auto& backward = begin_pass<BackwardPass>(std::this_thread::get_id());
  or_fail([&] { backward.begin(); });
  finish_backward(backward);
}

void Engine::finalize_backward() {
  const Lock lock = join();
  if (pass_) {
    throw Error(error_text("backward", "finalize_backward() was called inside ",
                           pass_->site().topic, ". Call it after the last backward has returned."));
  }
  const c10::NoGradGuard no_grad;
  context_.kept.begin_plain_backward();
  run_empty_backward();
  context_.route.await_reductions();  // even if no backward was the last
}

void Engine::finish_backward(BackwardPass& backward) {
  const ActivityScope checking(Activity::kCheck, "backward");
  ParameterList parameters;
  or_fail([&] { parameters = backward.finish(); });
  EarlySteps steps = backward.early_steps();
  end_pass();
  auto if_failed = c10::make_scope_exit([&] { steps.note_failure(); });
  // The pass is over, so a hook may step an optimizer.
  const auto clean_up = c10::make_scope_exit([&] {
    for (const auto& parameter : parameters) {
      parameter->gradient().discard_reduced();  // if a hook has thrown
      if (parameter->unsharded().residency() < Residency::kKeptReadable) {
        parameter->binding().expect_no_gradients();
      }
    }
  });
  // A step is about to follow, after which what the user has unsharded would be stale.
  Units trained = context_.kept.unsharded();
  std::erase_if(trained, [&](const auto& unit) {
    return std::ranges::none_of(unit->parameters, [&](const auto& each) {
      return each->gradient().has_reduced() || steps.was_offered(*each);
    });
  });
  reshard_now(std::move(trained));
  for (const auto& parameter : parameters) {
    if (parameter->gradient().has_reduced()) {
      parameter->deliver_gradient();
      steps.note_delivered(parameter);
    }
  }
  if_failed.release();
}

}  // namespace shardine::detail
