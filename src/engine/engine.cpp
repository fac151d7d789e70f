#include "engine/engine.h"

#include "compat/autograd.h"
#include "device/activity.h"
#include "engine/adoption.h"
#include "engine/edits/edits.h"
#include "engine/edits/renorm.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <mutex>

namespace shardine::detail {

Engine::Engine(Group group)
    : group_(std::move(group)),
      communicator_(group_.communicator()),
      exchange_(communicator_, registry_) {}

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
  to_reduce_.clear();
  try {
    exchange_.abandon();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The device itself has failed, and says so again at its next use.
  }
  for (const auto& parameter : living_) {
    parameter->forget_reduced_gradient();
    if (parameter->syncs()) {
      parameter->discard_gradient();
    }
  }
  end_pass();
}

void Engine::end_pass() {
  for (const auto& call : std::exchange(reached_, {})) {
    release(*call);
  }
  for (const auto& call : std::exchange(held_throughout_, {})) {
    release(*call);
  }
  for (const auto& [number, call] : std::exchange(paused_, {})) {
    call->runs_left = 0;
    release(*call);
  }
  for (const auto& parameter : std::exchange(shown_, {})) {
    parameter->follow_handle();
    parameter->expect_no_edit();
    parameter->hide();
  }
  links_.clear();
  const bool was_backward = std::exchange(pass_, Pass::kNone) == Pass::kBackward;
  if (was_backward) {
    kept_.clear();
  }
  exchange_.may_free(living_);
  for (const auto& parameter : std::exchange(living_, {})) {
    parameter->is_kept = false;
    parameter->show_unreduced();
  }
  communicator_.transport().set_whereabouts("");
  exchange_.end_pass(was_backward);
}

void Engine::open(const std::shared_ptr<Unit>& root, Refresh refresh) {
  const std::string name = root->name;  // a refresh may rename it
  const ActivityScope checking(Activity::kCheck, name);
  Buffers buffers = refresh();
  const Units tree = tree_of(root);
  const ParameterList parameters = parameters_of(tree);
  Site site = site_;
  if (!stack_.empty()) {
    site.topic += ", where it first calls unit '" + root->name + "'";
  }
  Buffers due;
  if (pass_ == Pass::kForward) {
    for (const auto& parameter : parameters) {
      parameter->check_values();
    }
    // What the user has cleared goes now, before this forward can add to it.
    for (const auto& parameter : hide_unreduced(parameters)) {
      parameter->show_unreduced();
    }
    if (communicator_.size() > 1) {
      due = root->buffer_schedule.due(std::move(buffers),
                                      std::ranges::all_of(parameters, &Parameter::syncs_gradient));
    }
  }
  const Adoption adoption =
      agree_and_adopt(communicator_, exchange_, site, parameters, report_on(due));
  take_rank_0s_buffers(communicator_, site, due, adoption.bodies);
  for (const auto& parameter : adoption.added) {
    follow_gradients(parameter);
  }
  exchange_.forget_stale(parameters);
  for (const auto& parameter : pass_ == Pass::kForward ? parameters : ParameterList()) {
    shown_.emplace_back(parameter)->show();
    parameter->expect_no_edit();
    if (c10::GradMode::is_enabled() && parameter->whole().requires_grad()) {
      links_.push_back(add_edge_to_handle(parameter->whole(), parameter->binding().handle(),
                                          parameter->title()));
    }
  }
  for (const auto& unit : tree) {
    unit->opened_in = passes_;
    if (unit->number == 0) {
      unit->number = ++clock_;
    }
  }
}

void Engine::follow_gradients(const std::shared_ptr<Parameter>& parameter) {
  registry_.add(parameter);
  if (pass_ == Pass::kBackward) {
    living_.push_back(parameter);
  }
  after_gradient_of(parameter->whole(), [weak = weak_from_this(), of = std::weak_ptr(parameter)] {
    const auto self = weak.lock();
    if (const auto arrived = of.lock(); self && arrived) {
      self->note_gradient(*arrived);
    }
  });
  parameter->open_backward = [weak = weak_from_this()] {
    if (const auto self = weak.lock()) {
      const std::scoped_lock lock(self->mutex_);
      if (self->pass_ == Pass::kNone) {
        self->begin_backward();
      }
    }
  };
}

std::vector<std::string> Engine::close(std::string_view body) {
  site_.position = "at its end";
  exchange_.check_late_edits(/*may_postpone=*/pass_ == Pass::kForward &&
                             c10::GradMode::is_enabled());
  ParameterList edited = exchange_.edited();
  std::ranges::copy_if(shown_, std::back_inserter(edited), [&](const auto& parameter) {
    return parameter->is_renormed && parameter->is_alias() && parameter->shows_an_edit() &&
           communicator_.size() > 1;
  });
  std::vector<std::string> bodies =
      exchange_.close(site_, join_parts({edited.empty() ? "" : "1", body}));
  bool has_edits = false;
  for (std::string& text : bodies) {
    std::vector<std::string> parts = split_parts(text);
    has_edits = has_edits || !parts.at(0).empty();
    text = std::move(parts.at(1));
  }
  if (has_edits) {
    settle_edits(std::move(edited));
  }
  return bodies;
}

void Engine::settle_edits(ParameterList edited) {
  std::ranges::sort(edited, {}, &Parameter::id);
  if (pass_ != Pass::kUnshard) {
    for (const auto& parameter : merge_renormed_rows(communicator_, site_, registry_, edited)) {
      Exchange::note_written(*parameter);
      exchange_.forget_stale({parameter});
    }
  }
  std::string lines;
  for (const auto& parameter : edited) {
    lines += edit_line(*parameter);
  }
  refuse_different_edits(communicator_, site_, communicator_.agree(site_, lines));
  for (const auto& parameter : edited) {
    parameter->keep_edit(communicator_.rank());
    Exchange::note_written(*parameter);
  }
  communicator_.agree(site_);  // every owner has written before any rank reads
}

void Engine::move_to(const Unit& unit) {
  site_.position = "at unit '" + unit.name + "'";
  communicator_.transport().set_whereabouts(site_.text());
}

void Engine::hold(Call& call, const std::weak_ptr<Unit>& next) {
  const ActivityScope gathering(Activity::kGather, call.unit->name);
  move_to(*call.unit);
  const auto upcoming = next.lock();
  exchange_.fetch(site_, call.parameters, upcoming ? upcoming->parameters : ParameterList());
  for (const auto& parameter : call.parameters) {
    if (!parameter->memory.defined()) {
      throw Error(error_text(site_.operation, "the weight ", parameter->title(),
                             " was moved between ",
                             "forward and backward. Move the model before the forward."));
    }
  }
  call.is_held = true;
  for (const auto& parameter : call.parameters) {
    parameter->hold();
  }
}

void Engine::release(Call& call) {
  if (std::exchange(call.is_held, false)) {
    call.has_lent = false;
    exchange_.may_free(call.parameters);
    for (const auto& parameter : call.parameters) {
      parameter->drop();
    }
  }
}

void Engine::collect_edits(const ParameterList& parameters, Watch how) {
  for (const auto& parameter : parameters) {
    parameter->absorb_assignment();
  }
  exchange_.inspect(parameters, how);
}

void Engine::unshard(const std::shared_ptr<Unit>& root, const Units& units, Refresh refresh) {
  const auto fetch = [&] {
    if (root->opened_in != passes_ && (pass_ != Pass::kBackward || root->opened_in == 0)) {
      open(root, refresh);
    }
    const ActivityScope gathering(Activity::kGather, root->name);
    ParameterList parameters = parameters_of(units);
    exchange_.fetch(site_, parameters, {});
    exchange_.watch(parameters, Watch::kUser);
    return parameters;
  };
  if (pass_ != Pass::kNone) {
    // The caller's backward will need them too. A backward has no caller, and fetches by itself.
    for (const auto& parameter : stack_.empty() ? ParameterList() : fetch()) {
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
  for (const auto& unit : units) {
    unsharded_[unit->number] = unit;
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
  const auto collect = [&] {
    const auto drop = c10::make_scope_exit([&] {
      for (const auto& unit : held) {
        const ParameterList parameters =
            std::exchange(unit->unsharded, {}).value_or(ParameterList());
        unsharded_.erase(unit->number);
        exchange_.may_free(parameters);
        for (const auto& parameter : parameters) {
          parameter->drop();
          if (pass_ != Pass::kBackward) {
            parameter->binding().rest();
          }
        }
      }
    });
    for (const auto& unit : held) {
      collect_edits(unit->unsharded.value_or(ParameterList()), Watch::kUser);
    }
  };
  if (pass_ != Pass::kNone) {
    collect();
    return;
  }
  begin_pass(Pass::kUnshard, {"reshard", "the reshard of unit '" + held.front()->name + "'"});
  or_abort([&] {
    collect();
    close({});
  });
  end_pass();
}

void Engine::free_memory(const ParameterList& parameters) {
  for (const auto& parameter : parameters) {
    if (parameter->is_held() || parameter->device().is_cpu()) {
      continue;
    }
    if (!parameter->is_placed(parameter->shard())) {
      parameter->unplace();
    } else if (parameter->is_offloaded() && !parameter->is_pinned()) {
      GatheredWeights::forget(*parameter);
      parameter->is_kept = false;
      parameter->memory.reset();
    }
  }
}

void Engine::with_reduced_gradients(const ParameterList& parameters,
                                    c10::function_ref<void()> action) {
  const ParameterList hidden = hide_unreduced(parameters);
  const auto show = c10::make_scope_exit([&] {
    for (const auto& parameter : hidden) {
      parameter->show_unreduced();
    }
  });
  action();
}

void Engine::discard_unreduced(const Units& units) {
  for (const auto& parameter : parameters_of(units)) {
    parameter->discard_gradient();
  }
}

}  // namespace shardine::detail
