#include "engine/pass/local_forwards.h"

#include "compat/autograd.h"
#include "compat/leaves.h"
#include "device/activity.h"
#include "device/memory.h"
#include "device/uploads.h"
#include "engine/adoption.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

namespace shardine::detail {
namespace {

bool is_acquired(const Parameter& parameter) {
  return parameter.unsharded().residency() == Residency::kAcquired;
}

/// Whether a step has come since the user's `unshard`. An edit changes the version too.
bool is_stale(const Parameter& parameter) {
  const StoreEntry* entry = parameter.storage().entry();
  return entry == nullptr ||
         (entry->shard_checksum && parameter.unsharded().shows_an_edit() &&
          entry->shard_checksum->get() != checksum_of(parameter.storage().shard_bytes()));
}

template <typename Test>
bool is_it_or_an_owner(const Unit& unit, const Test& test) {
  return test(unit) || std::ranges::any_of(unit.owners, [&](const auto& entry) {
           const auto owner = entry.lock();
           return owner && test(*owner);
         });
}

/// Whether its weights are still there from the forward of a root, as they are on every rank.
bool is_kept_part(const Unit& unit) {
  const auto is_root = [](const auto& entry) {
    const auto owner = entry.lock();
    return owner && owner->history.was_outermost;
  };
  const auto is_there = [](const auto& parameter) {
    const ParameterStorage& storage = parameter->storage();
    return parameter->unsharded().is_kept() && !parameter->unsharded().shows_an_edit() &&
           !parameter->options().is_renormed && storage.has_full_bytes() &&
           storage.is_placed(storage.shard());
  };
  return unit.is_part() && !unit.is_open_ended && unit.children.empty() &&
         !unit.parameters.empty() && std::ranges::all_of(unit.owners, is_root) &&
         std::ranges::all_of(unit.parameters, is_there);
}

[[noreturn]] void refuse_gradient(const Parameter& parameter) {
  throw Error(error_text("backward", "the weight ", parameter.title(), " has a gradient from a ",
                         "local forward, and its model has had no collective one. Call the model ",
                         "once with gradients enabled, on every rank."));
}

/// Brings an edit of a borrowed copy to the shard, whose other elements keep their precision.
void keep_edit(Parameter& parameter) {
  const bool shows_an_edit = parameter.unsharded().shows_an_edit();
  parameter.use().may_differ = parameter.use().may_differ || shows_an_edit;
  const at::Tensor shard = parameter.storage().shard();
  const at::Tensor& copy = parameter.unsharded().tensor();
  const bool may_hide_one = parameter.use().hides_edits[1] != false;
  if (!copy.is_alias_of(shard) && copy.sizes() == shard.sizes() &&
      (shows_an_edit || may_hide_one)) {
    const PlainTensorScope plain;
    await_uploads();
    merge_edit(shard.variable_data(), copy.to(shard.device()));
  }
}

}  // namespace

bool LocalForwards::is_taken(const Unit& unit) const {
  return std::ranges::any_of(running_, [&](const Forward& forward) {
    return forward.call->unit.get() == &unit && forward.call->thread != std::this_thread::get_id();
  });
}

bool LocalForwards::has(const Parameter& parameter) const {
  return std::ranges::any_of(
      running_, [&](const Forward& forward) { return forward.parameters.contains(&parameter); });
}

bool LocalForwards::covers(const Unit& unit) const {
  return !running_.empty() && unit.is_listed &&
         std::ranges::all_of(unit.parameters, [&](const auto& each) { return has(*each); }) &&
         std::ranges::all_of(unit.children, [&](const auto& each) { return covers(*each); });
}

// One rank has nobody to wait for, and ranks must merge the rows that an embedding renorms.
bool LocalForwards::is_replica(const Parameter& parameter) const {
  return parameter.policy().strategy == Strategy::kDdp && context_.communicator.size() > 1 &&
         !parameter.options().is_renormed && parameter.storage().holds_values();
}

ParameterList LocalForwards::to_evaluate(const std::shared_ptr<Unit>& root, Refresh refresh) {
  if (c10::GradMode::is_enabled() || in_custom_function()) {
    return {};
  }
  const auto may_differ = [&](const Unit& each) { return context_.buffers.may_differ(each); };
  const auto is_replicated = [&] {
    return root->is_replicated && context_.communicator.size() > 1 &&
           !is_it_or_an_owner(*root, may_differ);
  };
  if (is_replicated()) {
    refresh(/*is_local=*/true);  // it may find new parameters, which are not replicated yet
  }
  const Units tree = tree_of(root);
  const bool borrows = is_replicated() && std::ranges::all_of(tree, &Unit::is_replicated);
  ParameterList parameters = parameters_of(tree);
  if (parameters.empty() || !std::ranges::all_of(parameters, [&](const auto& each) {
        return is_acquired(*each) ? !is_stale(*each) : borrows && is_replica(*each);
      })) {
    return {};
  }
  checked(root->list_buffers());
  add_to(Count::kForwards);
  return parameters;
}

std::shared_ptr<Call> LocalForwards::begin(const std::shared_ptr<Unit>& root, Refresh refresh) {
  const bool is_kept = is_kept_part(*root);
  ParameterList parameters = is_kept ? root->parameters : to_evaluate(root, refresh);
  if (parameters.empty()) {
    return nullptr;
  }
  const auto call = std::make_shared<Call>(root, Call::Kind::kLocal);
  call->thread = std::this_thread::get_id();
  call->parameters = std::move(parameters);
  call->begin = ++context_.clock;
  call->first_node = next_node_number();
  Forward& forward = running_.emplace_back(Forward{.call = call});
  auto undo = c10::make_scope_exit([&] {
    give_back(forward);
    running_.pop_back();
  });
  for (const auto& parameter : call->parameters) {
    UnshardedParameter& unsharded = parameter->unsharded();
    if (is_kept) {
      unsharded.acquire();
      forward.acquired.push_back(parameter);
    } else if (!is_acquired(*parameter) && !has(*parameter)) {
      borrow(*parameter);
      forward.borrowed.push_back(parameter);
    }
    if (parameter->id() == 0) {  // until it is adopted, nothing would reduce its gradient
      after_gradient_of(unsharded.tensor(), [weak = std::weak_ptr(parameter)] {
        if (const auto of = weak.lock()) {
          of->gradient().discard();
          refuse_gradient(*of);
        }
      });
    } else if (c10::GradMode::is_enabled() && unsharded.tensor().requires_grad()) {
      forward.edges.push_back(add_edge_to_handle(unsharded.tensor(), parameter->binding().handle(),
                                                 parameter->title()));
    }
    forward.parameters.insert(parameter.get());
  }
  for (const auto& parameter : call->parameters) {
    parameter->binding().present();
  }
  context_.edits.watch(forward.acquired);
  undo.release();
  return call;
}

// The shard may not be placed yet, which takes all ranks.
void LocalForwards::borrow(Parameter& parameter) {
  parameter.check_values();
  has_moved(parameter, context_.communicator.rank());  // throws if it cannot be used
  const PlainTensorScope plain;
  const Policy& policy = parameter.policy();
  const at::Tensor shard = parameter.storage().shard();
  StoreEntry* entry = parameter.storage().entry();
  if (entry != nullptr && entry->store != nullptr && entry->memory.defined() &&
      !parameter.unsharded().is_kept()) {  // or the model would be cast twice
    context_.route.await_streams();
    context_.edits.late().await_reads();
    entry->forget_copy();
    entry->memory.reset();
  }
  const at::ScalarType dtype = shard.is_floating_point()
                                   ? policy.precision.param_dtype.value_or(shard.scalar_type())
                                   : shard.scalar_type();
  parameter.unsharded().follow_handle();
  parameter.unsharded().borrow(shard.to(policy.offload ? policy.device : shard.device(), dtype));
  parameter.unsharded().expect_no_edit();
}

void LocalForwards::hook_outputs(const std::shared_ptr<Call>& call, std::span<at::Tensor> outputs,
                                 const std::function<void()>& reached) {
  call->copy_views(outputs);
  if (!call->is_outermost() || next_node_number() == call->first_node) {
    return;
  }
  call->unit->history.last_end = call->end = ++context_.clock;
  call->runs_left = 0;
  const uint64_t label = digest_of(*call->unit);
  const auto unknown = std::ranges::find(call->parameters, 0, &Parameter::id);
  if (unknown != call->parameters.end()) {
    call->hook_outputs(outputs, label, [of = *unknown] { refuse_gradient(*of); });
    return;
  }
  call->hook_outputs(outputs, label, reached);
  context_.calls.forget_old_calls();
  context_.calls.add(call, label, call->thread);
}

void LocalForwards::give_back(const Forward& forward) {
  for (const auto& parameter : forward.borrowed) {
    parameter->unsharded().give_back();
  }
  context_.weights.release(forward.acquired);
}

// No other rank is there to compare them with.
void LocalForwards::refuse_edits(const Forward& forward) {
  const auto drop = c10::make_scope_exit([&] {
    context_.edits.end_pass();
    context_.weights.end_pass();
  });
  context_.edits.inspect(forward.acquired, Editor::kForward);
  const auto shows_an_edit = [](const auto& each) { return each->unsharded().shows_an_edit(); };
  if (context_.edits.has_edits() || std::ranges::any_of(forward.acquired, shows_an_edit)) {
    throw Error(error_text("forward", "'", forward.call->unit->name, "' has edited its weights ",
                           "between the forward and the backward of its unit. Call it inside that ",
                           "forward, or in a method passed to register_fsdp_forward_method()."));
  }
}

void LocalForwards::end(const std::shared_ptr<Call>& call) {
  const auto found = std::ranges::find(running_, call, &Forward::call);
  if (found == running_.end()) {
    return;
  }
  const Forward forward = std::move(*found);
  running_.erase(found);
  const auto finish = c10::make_scope_exit([&] { give_back(forward); });
  for (const auto& parameter : forward.borrowed) {
    keep_edit(*parameter);
  }
  if (!forward.acquired.empty()) {
    refuse_edits(forward);
  }
}

}  // namespace shardine::detail
