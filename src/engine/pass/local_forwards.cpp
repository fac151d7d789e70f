#include "engine/pass/local_forwards.h"

#include "compat/autograd.h"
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

/// Brings an edit of a borrowed copy to the shard, whose other elements keep their precision.
void keep_edit(Parameter& parameter) {
  const bool shows_an_edit = parameter.unsharded().shows_an_edit();
  parameter.use().is_edited_alone = parameter.use().is_edited_alone || shows_an_edit;
  const at::Tensor shard = parameter.storage().shard();
  const at::Tensor& copy = parameter.unsharded().tensor();
  const bool may_hide_one = parameter.use().hides_edits[1] != false;
  if (!copy.is_alias_of(shard) && copy.sizes() == shard.sizes() &&
      (shows_an_edit || may_hide_one)) {
    const PlainTensorScope plain;
    await_uploads();
    const at::Tensor edited = copy.to(shard.device());
    shard.variable_data().copy_(shard.where(shard.to(edited.scalar_type()).eq(edited), edited));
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
         !parameter.options().is_renormed;
}

std::shared_ptr<Call> LocalForwards::begin(const std::shared_ptr<Unit>& root, Refresh refresh) {
  if (c10::GradMode::is_enabled() || in_custom_function()) {
    return nullptr;
  }
  const bool is_replicated = root->is_replicated && context_.communicator.size() > 1 &&
                             !is_it_or_an_owner(*root, [&](const Unit& each) {
                               return context_.buffers.may_differ(each);
                             });
  if (is_replicated) {
    refresh(/*is_local=*/true);
  }
  ParameterList parameters = parameters_of(tree_of(root));
  if (parameters.empty() || !std::ranges::all_of(parameters, [&](const auto& each) {
        return is_acquired(*each) ? !is_stale(*each) : is_replicated && is_replica(*each);
      })) {
    return nullptr;
  }
  add_to(Count::kForwards);
  const auto call = std::make_shared<Call>(root, Call::Kind::kLocal);
  call->thread = std::this_thread::get_id();
  call->parameters = std::move(parameters);
  Forward& forward = running_.emplace_back(Forward{.call = call});
  auto undo = c10::make_scope_exit([&] {
    for (const auto& parameter : forward.borrowed) {
      parameter->unsharded().give_back();
    }
    running_.pop_back();
  });
  for (const auto& parameter : call->parameters) {
    if (!is_acquired(*parameter) && !has(*parameter)) {
      borrow(*parameter);
      forward.borrowed.push_back(parameter);
    }
    forward.parameters.insert(parameter.get());
  }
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

void LocalForwards::end(const std::shared_ptr<Call>& call) {
  const auto found = std::ranges::find(running_, call, &Forward::call);
  if (found == running_.end()) {
    return;
  }
  const ParameterList borrowed = std::move(found->borrowed);
  running_.erase(found);
  const auto give_back = c10::make_scope_exit([&] {
    for (const auto& parameter : borrowed) {
      parameter->unsharded().give_back();
    }
  });
  for (const auto& parameter : borrowed) {
    keep_edit(*parameter);
  }
}

}  // namespace shardine::detail
