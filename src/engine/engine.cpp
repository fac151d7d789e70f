#include "engine/engine.h"

#include "comm/shared/shared_transport.h"
#include "engine/adoption.h"
#include "engine/edits.h"
#include "engine/graph.h"

#include <algorithm>
#include <mutex>

namespace shardine::detail {

Engine::Engine(Group group)
    : group_(std::move(group)),
      communicator_(group_.communicator()),
      exchange_(dynamic_cast<SharedTransport*>(&communicator_.transport()) != nullptr
                    ? make_shared_exchange(communicator_)
                    : make_gathered_exchange(communicator_, registry_)) {}

std::shared_ptr<Engine> Engine::of(const Group& group) {
  static std::mutex mutex;
  static std::map<const Communicator*, std::weak_ptr<Engine>> engines;
  const std::scoped_lock lock(mutex);
  std::erase_if(engines, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Engine>& entry = engines[&group.communicator()];
  std::shared_ptr<Engine> engine = entry.lock();
  if (!engine) {
    entry = engine = std::make_shared<Engine>(group);
  }
  return engine;
}

void Engine::begin_pass(Pass pass, Site site) {
  pass_ = pass;
  ++passes_;
  site_ = std::move(site);
  shared_errors_ = communicator_.shared_errors();
  failed_place_.clear();
}

void Engine::or_abort(c10::function_ref<void()> part) {
  try {
    part();
  } catch (const std::exception& error) {
    abort_pass(summary_of(error));
    throw;
  }
}

void Engine::abort_pass(std::string_view cause) noexcept {
  if (pass_ == Pass::kNone) {
    return;
  }
  if (communicator_.shared_errors() == shared_errors_) {
    communicator_.fail(site_, cause);
  }
  exchange_->abandon();
  to_reduce_.clear();
  if (pass_ == Pass::kBackward) {
    for (const auto& parameter : registry_.living()) {
      parameter->forget_reduced_gradient();
      if (parameter->syncs_gradient) {
        parameter->discard_gradient();
      }
    }
  }
  end_pass();
}

void Engine::end_pass() {
  for (const auto& call : std::exchange(reached_, {})) {
    release(*call);
  }
  for (const auto& parameter : std::exchange(shown_, {})) {
    parameter->follow_handle();
    parameter->hide();
  }
  links_.clear();
  if (pass_ == Pass::kBackward) {
    kept_.clear();
    for (const auto& parameter : registry_.living()) {
      parameter->is_kept = false;
    }
  }
  pass_ = Pass::kNone;
  communicator_.transport().set_whereabouts("");
  exchange_->end_pass();
}

void Engine::open(const std::shared_ptr<Unit>& root, Refresh refresh) {
  refresh();
  const Units tree = tree_of(root);
  const Parameters parameters = parameters_of(tree);
  for (const auto& parameter : meet_and_adopt(communicator_, *exchange_, site_, parameters)) {
    registry_.add(parameter);
    // A backward usually opens at an output. This catches one that comes another way.
    after_gradient_of(parameter->whole(), [weak = weak_from_this()] {
      if (const auto self = weak.lock(); self && self->pass_ == Pass::kNone) {
        self->begin_backward();
      } else if (self && self->pass_ == Pass::kForward) {
        self->has_inner_backward_ = true;
      }
    });
  }
  for (const auto& parameter : parameters) {
    if (!parameter->is_held() && !parameter->is_edited) {
      parameter->arrival.reset();  // its shards may have been written since
      parameter->is_kept = false;
    }
  }
  for (const auto& parameter : pass_ == Pass::kForward ? parameters : Parameters()) {
    shown_.emplace_back(parameter)->show();
    if (c10::GradMode::is_enabled() && parameter->whole().requires_grad()) {
      links_.push_back(
          link_to_handle(parameter->whole(), parameter->binding().handle(), parameter->title()));
    }
  }
  for (const auto& unit : tree) {
    unit->opened_in = passes_;
  }
}

std::vector<std::string> Engine::close(std::string_view body) {
  site_.place = "at its end";
  const Parameters edited = exchange_->edited();
  std::vector<std::string> bodies =
      exchange_->close(site_, (edited.empty() ? "-" : "E") + std::string(body));
  if (std::ranges::any_of(bodies, [](const std::string& text) { return text[0] == 'E'; })) {
    settle_edits(communicator_, site_, edited);
  }
  for (std::string& text : bodies) {
    text.erase(0, 1);
  }
  return bodies;
}

void Engine::move_to(const Unit& unit) {
  site_.place = "at unit '" + unit.name + "'";
  communicator_.transport().set_whereabouts(site_.text());
}

void Engine::hold(Call& call, const std::weak_ptr<Unit>& next) {
  move_to(*call.unit);
  const auto upcoming = next.lock();
  exchange_->fetch(site_, call.parameters, upcoming ? upcoming->parameters : Parameters());
  call.is_held = true;
  for (const auto& parameter : call.parameters) {
    parameter->hold();
  }
}

void Engine::release(Call& call) {  // NOLINT(*-to-static)
  if (std::exchange(call.is_held, false)) {
    for (const auto& parameter : call.parameters) {
      parameter->drop();
    }
  }
}

void Engine::collect_edits(const Parameters& parameters) {
  for (const auto& parameter : parameters) {
    parameter->absorb_assignment();
  }
  exchange_->inspect(parameters);
}

void Engine::unshard(const std::shared_ptr<Unit>& root, const Units& units, Refresh refresh) {
  const auto fetch = [&] {
    if (root->opened_in != passes_ && (pass_ != Pass::kBackward || root->opened_in == 0)) {
      open(root, refresh);
    }
    Parameters parameters = parameters_of(units);
    exchange_->fetch(site_, parameters, {});
    exchange_->watch(parameters);
    return parameters;
  };
  if (pass_ != Pass::kNone) {
    // The caller's backward will need them too. A backward has no caller, and fetches by itself.
    for (const auto& parameter : stack_.empty() ? Parameters() : fetch()) {
      parameter->hold();
      stack_.back()->parameters.push_back(parameter);
    }
    return;
  }
  reshard(units);  // their shards may have been written since
  begin_pass(Pass::kUnshard, {"unshard", "the unshard of unit '" + root->name + "'"});
  or_abort([&] {
    fetch();
    close({});
  });
  std::erase_if(unsharded_,
                [](const auto& unit) { return unit.expired() || !unit.lock()->unsharded; });
  for (const auto& unit : units) {
    unsharded_.push_back(unit);
    unit->unsharded = unit->parameters;
    for (const auto& parameter : unit->parameters) {
      parameter->hold();
      parameter->binding().expect_gradients();
    }
  }
  end_pass();
}

void Engine::reshard(const Units& units) {
  Units held = units;
  std::erase_if(held, [](const auto& unit) { return !unit->unsharded; });
  if (held.empty()) {
    return;
  }
  const auto drop = [&] {
    for (const auto& unit : held) {
      for (const auto& parameter : std::exchange(unit->unsharded, {}).value_or(Parameters())) {
        parameter->drop();
        if (pass_ != Pass::kBackward) {
          parameter->binding().rest();
        }
      }
    }
  };
  const bool is_own_pass = pass_ == Pass::kNone;
  if (is_own_pass) {
    begin_pass(Pass::kUnshard, {"reshard", "the reshard of unit '" + held.front()->name + "'"});
  }
  try {
    for (const auto& unit : held) {
      collect_edits(unit->unsharded.value_or(Parameters()));
    }
    if (is_own_pass) {
      close({});
    }
  } catch (const std::exception& error) {
    drop();
    if (is_own_pass) {
      abort_pass(summary_of(error));
    }
    throw;
  }
  drop();
  if (is_own_pass) {
    end_pass();
  }
}

void Engine::discard_unreduced(const Units& units) {
  for (const auto& parameter : parameters_of(units)) {
    parameter->discard_gradient();
  }
}

}  // namespace shardine::detail
