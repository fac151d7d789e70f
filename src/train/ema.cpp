#include "base/text.h"
#include "device/memory.h"
#include "sharding/shard_spec.h"

#include <shardine/train/callbacks.h>

#include <unordered_set>

namespace shardine {

Ema::Ema(const EmaOptions& options) : options_(options) {
  detail::require("fit", options.decay >= 0 && options.decay < 1, "decay must be from 0 to below 1",
                  options.decay);
}

void Ema::on_setup(Progress& progress) {
  std::unordered_set<const c10::TensorImpl*> optimized;
  for (const optim::Optimizer* optimizer : progress.optimizers) {
    for (const Shard& shard : optimizer->parameters()) {
      optimized.insert(shard.local().unsafeGetTensorImpl());
    }
  }
  const detail::PlainTensorScope plain;
  weights_.clear();
  steps_ = 0;
  for (const auto& [name, shard] : progress.model->named_parameters()) {
    const at::Tensor& local = shard.local();
    if (local.requires_grad() && optimized.contains(local.unsafeGetTensorImpl())) {
      const at::ScalarType dtype = c10::promoteTypes(local.scalar_type(), at::kFloat);
      weights_.push_back(
          {name, local, {detail::new_like(local.detach(), dtype), shard.spec(), shard.group()}});
    }
  }
}

void Ema::on_start(Progress& /*progress*/) {
  const detail::PlainTensorScope plain;
  for (const Weight& weight : weights_) {
    if (steps_ == 0) {  // no resume has filled it
      weight.average.local().copy_(weight.trained);
    }
  }
}

void Ema::on_step(Progress& /*progress*/) {
  const auto steps = static_cast<double>(++steps_);
  const double decay = std::min(options_.decay, options_.warm_up ? (1 + steps) / (10 + steps) : 1);
  const detail::PlainTensorScope plain;
  for (const Weight& weight : weights_) {
    // Not `lerp_`, whose vectors and tail round differently, and so depend on the sharding.
    const at::Tensor& average = weight.average.local();
    average.add_(weight.trained.sub(average).mul_(1 - decay));
  }
}

void Ema::before_validation(Progress& /*progress*/) {
  const detail::PlainTensorScope plain;
  for (Weight& weight : weights_) {
    weight.set_aside = weight.trained.clone();
    weight.trained.copy_(weight.average.local());
  }
}

void Ema::after_validation(Progress& /*progress*/) {
  const detail::PlainTensorScope plain;
  for (Weight& weight : weights_) {
    if (weight.set_aside.defined()) {
      weight.trained.copy_(std::exchange(weight.set_aside, {}));
    }
  }
}

void Ema::on_end(Progress& /*progress*/) {
  const detail::PlainTensorScope plain;
  for (const Weight& weight : std::exchange(weights_, {})) {
    weight.trained.copy_(weight.average.local());
  }
}

State Ema::state() {
  State state{{"steps", steps_}};
  for (const Weight& weight : weights_) {
    state.push_back({"average." + weight.name, weight.average});
  }
  return state;
}

}  // namespace shardine
