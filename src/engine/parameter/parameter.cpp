#include "engine/parameter/parameter.h"

#include "base/text.h"
#include "compat/leaves.h"
#include "engine/parameter/unfilled.h"

#include <shardine/error.h>

#include <c10/util/ScopeExit.h>

namespace shardine::detail {

Parameter::Parameter(std::string name, at::IntArrayRef shape, Policy policy, at::Tensor unsharded,
                     std::unique_ptr<Binding> binding)
    : name_(std::move(name)),
      title_("'" + name_ + "'"),
      policy_(std::move(policy)),
      binding_(std::move(binding)),
      storage_(ShardSpec(shape, policy_.mesh, policy_.dim), policy_, *binding_),
      unsharded_(std::move(unsharded), storage_, *binding_, title_),
      gradient_(unsharded_.tensor(), storage_, *binding_, title_) {
  options_.may_be_unfilled = storage_.shard().is_meta();
}

void Parameter::rename(std::string name, std::string unit) {
  name_ = std::move(name);
  unit_name_ = std::move(unit);
  title_ = "'" + name_ + "'" + (unit_name_.empty() ? "" : " of unit '" + unit_name_ + "'");
  unsharded_.follow_title();
}

void Parameter::set_layout(at::MemoryFormat format) {
  binding_->forget_last_gradient();
  storage_.set_layout(format);
  unsharded_.follow_layout();
}

void Parameter::free_device_memory() {
  const Residency residency = unsharded_.residency();
  if (residency == Residency::kAcquired || device().is_cpu()) {
    return;
  }
  if (!storage_.is_placed(storage_.shard())) {  // the next forward places it anew
    binding_->expect_gradients();
    move_unreduced_to_host();
    unsharded_.stop_keeping(Residency::kKeptReadable);
    set_layout(at::MemoryFormat::Contiguous);
  } else if (storage_.is_offloaded() && residency != Residency::kKeptReadable) {
    binding_->expect_gradients();
    move_unreduced_to_host();
    binding_->expect_no_gradients();
    unsharded_.stop_keeping(Residency::kKeptForBackward);
    storage_.entry()->forget_copy();
    storage_.entry()->memory.reset();
  }
}

void Parameter::move_unreduced_to_host() {
  with_reduced_gradients({shared_from_this()}, [&] { gradient_.move_unreduced_to_host(); });
}

void Parameter::check_values() {
  old_views_.check(binding_->handle(), title_);
  if (options_.may_be_unfilled && storage_.holds_values()) {  // or else the front end checks
    const at::Tensor shard = storage_.shard();
    if (is_unfilled(shard)) {
      refuse_unfilled("the weight " + title_);
    }
    options_.may_be_unfilled = shard.is_meta();
  }
}

bool Parameter::steps_in_backward() const {
  return options_.steps_in_backward || has_gradient_sink(binding_->handle());
}

void Parameter::deliver_gradient() {
  if (gradient_.has_reduced()) {
    old_views_.lock(title_);  // a step is about to make them stale
    is_delivering_ = true;
    const auto done = c10::make_scope_exit([&] { is_delivering_ = false; });
    gradient_.deliver();
    // That of a bias or a norm takes no memory to speak of, and much time to make anew.
    constexpr int64_t kMostKeptBytes = 8 << 10;
    if (storage_.shard_bytes().numel() > kMostKeptBytes && steps_in_backward()) {
      binding_->forget_last_gradient();
    }
  }
}

void check_shardable(const std::string& name, const at::Tensor& tensor) {
  const auto refuse = [&](const auto&... why) {
    throw std::invalid_argument(error_text("shard", "'", name, "' ", why...));
  };
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized()) {
    refuse("is not a dense tensor. Make it dense, or keep it as a buffer.");
  }
  if (tensor.requires_grad() && !can_sum(tensor.scalar_type())) {
    refuse("has dtype ", tensor.scalar_type(),
           ", whose gradients cannot be summed. Cast or freeze it.");
  }
}

ParameterList hide_stand_ins(const ParameterList& parameters, bool has_grown) {
  ParameterList kept;
  std::shared_ptr<Parameter> changed;
  for (const auto& parameter : parameters) {
    const auto fate = parameter->gradient().hide_stand_in(has_grown);
    if (fate == GradientStandIn::Fate::kKept) {
      kept.push_back(parameter);
    } else if (fate == GradientStandIn::Fate::kChanged) {
      changed = parameter;
    }
  }
  if (changed) {
    show_stand_ins(kept);
    throw Error(error_text("backward", "the gradient of ", changed->title(), " was replaced or ",
                           "edited while it was not reduced, and is lost. Change gradients after ",
                           "a backward with gradient sync on."));
  }
  return kept;
}

void show_stand_ins(const ParameterList& parameters) {
  for (const auto& parameter : parameters) {
    parameter->gradient().show_stand_in();
  }
}

void with_reduced_gradients(const ParameterList& parameters, c10::function_ref<void()> action) {
  const ParameterList hidden = hide_stand_ins(parameters);
  const auto show = c10::make_scope_exit([&] { show_stand_ins(hidden); });
  action();
}

}  // namespace shardine::detail
