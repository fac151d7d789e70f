#include <shardine/optim/grad_scaler.h>

#include "optim/loss_scale.h"

namespace shardine {

GradScaler::GradScaler(const GradScalerOptions& options) {
  if (options.enabled) {
    scale_ =
        std::make_unique<detail::LossScale>(StateDict{.scale = options.init_scale,
                                                      .growth_factor = options.growth_factor,
                                                      .backoff_factor = options.backoff_factor,
                                                      .growth_interval = options.growth_interval,
                                                      .growth_tracker = 0});
  }
}

GradScaler::GradScaler(GradScaler&&) noexcept = default;
GradScaler& GradScaler::operator=(GradScaler&&) noexcept = default;
GradScaler::~GradScaler() = default;

at::Tensor GradScaler::scale(const at::Tensor& loss) const {
  return scale_ ? scale_->scale(loss) : loss;
}

void GradScaler::unscale_(optim::Optimizer& optimizer) {
  unscale(&optimizer, optimizer.parameters());
}

bool GradScaler::step(optim::Optimizer& optimizer) {
  const auto unscaling =
      scale_ ? scale_->prepare_step(&optimizer, optimizer.gradients(), /*is_folded=*/true)
             : detail::Unscaling();
  if (unscaling) {
    optimizer.step(*unscaling);
  } else {
    optimizer.skip_step();
  }
  if (scale_) {
    scale_->finish_step(&optimizer, optimizer.gradients());
  }
  return unscaling.has_value();
}

void GradScaler::unscale(const void* optimizer, const Parameters& parameters) {
  if (scale_) {
    scale_->unscale(optimizer, detail::Gradients(parameters.shards));
  }
}

bool GradScaler::may_step(const void* optimizer, const Parameters& parameters) {
  return !scale_ ||
         scale_->prepare_step(optimizer, detail::Gradients(parameters.shards), /*is_folded=*/false);
}

void GradScaler::update() {
  if (scale_) {
    scale_->update(std::nullopt);
  }
}

double GradScaler::get_scale() const { return scale_ ? scale_->state().scale : 1; }

GradScaler::StateDict GradScaler::state_dict() const {
  return scale_ ? scale_->state() : StateDict{};
}

void GradScaler::load_state_dict(const StateDict& dict) {
  if (scale_) {
    scale_->load(dict);
  }
}

}  // namespace shardine
