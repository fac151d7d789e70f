#include "compat/autograd.h"
#include "device/activity.h"
#include "engine/engine.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <limits>
#include <set>

namespace shardine::detail {
namespace {

/// Those whose gradients are to be reduced.
ParameterList in_reverse_order_of_use(const ParameterList& parameters) {
  ParameterList order(parameters.rbegin(), parameters.rend());
  std::erase_if(order, [](const auto& parameter) {
    return !parameter->syncs() || !parameter->whole().requires_grad();
  });
  std::ranges::stable_sort(order, std::greater(), &Parameter::first_use);
  return order;
}

/// Those that get no gradient come last. Empty if the running backward cannot be foreseen.
ParameterList in_order_of_arrival(const ParameterList& parameters) {
  const auto arrivals = foresee_gradients();
  std::vector<std::pair<std::optional<uint64_t>, size_t>> places;
  for (size_t index = 0; !arrivals.empty() && index < parameters.size(); ++index) {
    const auto found = arrivals.find(parameters[index]->whole().unsafeGetTensorImpl());
    places.emplace_back(found != arrivals.end() ? std::optional(found->second) : std::nullopt,
                        index);
  }
  std::ranges::sort(places, std::greater());
  ParameterList order;
  order.reserve(places.size());
  for (const auto& [arrival, index] : places) {
    order.push_back(parameters[index]);
  }
  return order;
}

std::vector<uint64_t> ids_of(const ParameterList& parameters) {
  std::vector<uint64_t> ids(parameters.size());
  std::ranges::transform(parameters, ids.begin(), &Parameter::id);
  return ids;
}

}  // namespace

void Engine::begin_backward() {
  if (pins_ == Pins::kNeeded && !c10::GradMode::is_enabled()) {
    pins_ = Pins::kUsed;
  }
  open_backward();
  const auto self = shared_from_this();
  at_end_of_backward([self] { self->end_backward(); },
                     [self, pass = passes_] {
                       const std::scoped_lock lock(self->mutex_);
                       if (self->passes_ == pass) {
                         self->abort_pass("autograd raised an error there.");
                       }
                     });
}

void Engine::open_backward() {
  const ActivityScope checking(Activity::kCheck, "backward");
  add_to(Count::kBackwards);
  begin_pass(Pass::kBackward, {"backward", "a backward", {}, Site::Kind::kGradients});
  or_abort([&] {
    living_ = registry_.living();
    for (const auto& parameter : living_) {
      parameter->binding().expect_gradients();
      parameter->follow_handle();
      remove_stale_edge(parameter->whole(), parameter->binding().handle());
      if (parameter->shows_an_edit()) {  // a recomputation must see it, as it would unsharded
        exchange_.forget_stale({parameter});
        Exchange::publish(*parameter);
        parameter->expect_no_edit();
      }
    }
    hide_unreduced(living_);
    agree_on_order();
    // Held throughout, these also serve tensors that left their forward as no output. None is
    // gathered for that: it may be of a model that another rank has freed by now.
    for (const auto& [number, kept] : kept_) {
      if (const auto unit = kept.lock();
          unit && std::ranges::all_of(unit->parameters, &Parameter::is_kept)) {
        unit->held_in_backward = held_throughout_.emplace_back(std::make_shared<Call>(unit));
        hold(*held_throughout_.back(), {});
      }
    }
  });
}

void Engine::agree_on_order() {
  const ParameterList by_use = in_reverse_order_of_use(living_);
  const ParameterList foreseen = in_order_of_arrival(by_use);
  const std::vector<std::string> bodies = exchange_.open_backward(
      site_, join_parts({pack(ids_of(by_use)), std::to_string(hash_of(pack(ids_of(foreseen))))}),
      living_);
  is_foreseen_ = !foreseen.empty() && std::ranges::count(bodies, bodies[0]) == std::ssize(bodies);
  if (is_foreseen_) {
    to_reduce_.assign(foreseen.begin(), foreseen.end());
    return;
  }
  // The lists differ when a garbage collector has freed an old model on some ranks only.
  std::vector<uint64_t> ids = unpack<uint64_t>(split_parts(bodies[0])[0]);
  for (const std::string& body : bodies) {
    if (body != bodies[0]) {
      std::vector<uint64_t> theirs = unpack<uint64_t>(split_parts(body)[0]);
      std::ranges::sort(theirs);
      std::erase_if(ids, [&](uint64_t id) { return !std::ranges::binary_search(theirs, id); });
    }
  }
  for (const uint64_t id : ids) {
    to_reduce_.push_back(registry_.at(id));
  }
}

void Engine::note_gradient(Parameter& parameter) {
  const std::scoped_lock lock(mutex_);
  if (pass_ != Pass::kBackward) {
    hide_unreduced({parameter.shared_from_this()}, /*has_grown=*/true);
  }
  if (pass_ == Pass::kNone) {
    begin_backward();  // it usually opens at an output, but this one has come another way
  }
  parameter.arrived_in = passes_;
  if (pass_ == Pass::kForward) {
    has_inner_backward_ = true;
  } else if (pass_ == Pass::kBackward && is_foreseen_) {
    offer_complete(std::numeric_limits<uint64_t>::max());
    exchange_.poll(site_);
  }
}

void Engine::reach(const std::shared_ptr<Call>& call) {
  const std::scoped_lock lock(mutex_);
  if (pass_ == Pass::kNone) {
    begin_backward();
  }
  if (call->is_held) {
    if (call->runs_left > 0 && c10::GradMode::is_enabled()) {
      pin(*call);  // create_graph, between two forwards of a list
    }
    return;
  }
  // A weight that is tied to that of the call before stays in its modules, however many they are.
  std::ranges::for_each(call->parameters, &Parameter::show);
  const auto hide =
      c10::make_scope_exit([&] { std::ranges::for_each(call->parameters, &Parameter::hide); });
  for (const auto& earlier : reached_) {
    if (earlier->begin > call->end) {
      collect_borrowers_edits(*earlier);
      release(*earlier);
    }
  }
  std::erase_if(reached_, [](const auto& earlier) { return !earlier->is_held; });
  if (pass_ == Pass::kBackward) {
    offer_complete(call->unit->last_end);
  }
  // Calls that return the same tensor are reached from the inside out.
  std::shared_ptr<Call> innermost = call;
  for (const auto& other : reached_) {
    innermost = other->begin > innermost->begin ? other : innermost;
  }
  hold(*call, innermost->next_in_backward);
  reached_.push_back(call);
  if (innermost != call) {
    move_to(*innermost->unit);
  }
  if (call->is_recomputation) {
    // A reentrant checkpoint runs a backward of its own, whose calls are later than all others.
    const auto release_later = [self = shared_from_this(), call] {
      const std::scoped_lock later_lock(self->mutex_);
      self->release(*call);
    };
    at_end_of_backward(release_later, nullptr);
  } else {
    call->unit->held_in_backward = call;
  }
  if (c10::GradMode::is_enabled()) {
    pin(*call);  // create_graph
  }
}

std::shared_ptr<Call> Engine::lender_for(const Unit& unit) {
  auto lender = unit.held_in_backward.lock();
  if (unit.modules == 1 || pass_ != Pass::kBackward || !lender || !lender->is_held) {
    return nullptr;
  }
  if (!std::exchange(lender->has_lent, true)) {
    exchange_.watch(lender->parameters, Watch::kRecomputation);
  }
  return lender;
}

void Engine::collect_borrowers_edits(Call& call) {
  if (call.has_lent) {
    collect_edits(call.parameters, Watch::kRecomputation);
  }
}

void Engine::offer_complete(uint64_t time) {
  const auto is_complete = [&](const Parameter& parameter) {
    return parameter.first_use >= time || (is_foreseen_ && parameter.arrived_in == passes_);
  };
  for (; !to_reduce_.empty() && is_complete(*to_reduce_.front()); to_reduce_.pop_front()) {
    exchange_.offer(to_reduce_.front()->reduction(group_.size()));
  }
}

void Engine::reduce_latecomers() {
  std::vector<uint64_t> late;
  std::vector<uint64_t> unsynced;
  for (const auto& parameter : living_) {
    if (!parameter->syncs()) {
      unsynced.push_back(parameter->id);
      parameter->set_gradient_aside();
    } else if (parameter->has_gradient()) {
      late.push_back(parameter->id);
    }
  }
  const std::vector<std::string> reports = close(join_parts({pack(late), pack(unsynced)}));
  std::set<uint64_t> all_late;
  for (const std::string& report : reports) {
    const auto ids = unpack<uint64_t>(split_parts(report)[0]);
    all_late.insert(ids.begin(), ids.end());
  }
  if (all_late.empty()) {
    return;
  }
  for (size_t rank = 0; rank < reports.size(); ++rank) {
    for (const uint64_t id : unpack<uint64_t>(split_parts(reports[rank])[1])) {
      if (all_late.contains(id)) {
        communicator_.refuse(error_text("backward", "ranks disagree: rank ", rank,
                                        " has gradient sync off for ", registry_.at(id)->title(),
                                        ", and another has it on. Set it alike on every rank."));
      }
    }
  }
  for (const uint64_t id : all_late) {
    exchange_.offer(registry_.at(id)->reduction(group_.size()));
  }
  exchange_.close(site_, {});
}

// A step is about to follow, after which their wholes would be stale.
void Engine::reshard_trained_units() {
  Units trained;
  std::erase_if(unsharded_, [](const auto& entry) { return entry.second.expired(); });
  for (const auto& [number, entry] : unsharded_) {
    if (auto unit = entry.lock();
        unit && std::ranges::any_of(unit->parameters, &Parameter::has_reduced_gradient)) {
      trained.push_back(std::move(unit));
    }
  }
  reshard(trained);
}

void Engine::end_backward() {
  if (pass_ != Pass::kBackward) {
    return;
  }
  const ActivityScope checking(Activity::kCheck, "backward");
  or_abort([&] {
    for (const auto* calls : {&reached_, &held_throughout_}) {
      for (const auto& call : *calls) {
        collect_borrowers_edits(*call);
      }
    }
    offer_complete(0);
    reduce_latecomers();
  });
  const ParameterList parameters = living_;
  end_pass();
  // The pass is over, so a hook may step an optimizer.
  const auto finish = c10::make_scope_exit([&] {
    for (const auto& parameter : parameters) {
      parameter->forget_reduced_gradient();  // if a hook has thrown
      if (!parameter->is_held() && !parameter->is_pinned()) {
        parameter->binding().rest();
      }
    }
  });
  reshard_trained_units();
  for (const auto& parameter : parameters) {
    parameter->deliver_gradient();
  }
}

}  // namespace shardine::detail
