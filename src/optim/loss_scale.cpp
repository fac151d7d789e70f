#include "optim/loss_scale.h"

#include "base/text.h"
#include "optim/backward_steps.h"

#include <shardine/error.h>

#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <cmath>

namespace shardine::detail {
namespace {

/// The scale is a float32 in torch.
double as_float(double value) { return static_cast<float>(value); }

/// Below the smallest normal float its inverse would overflow, and no step would ever run again.
double usable(double scale) {
  return std::max<double>(as_float(scale), std::numeric_limits<float>::min());
}

}  // namespace

LossScale::LossScale(const GradScaler::StateDict& state) {
  require("scaler", state.scale > 0, "The scale must be positive", state.scale);
  require("scaler", state.growth_factor > 1, "The growth factor must be > 1.0",
          state.growth_factor);
  require("scaler", state.backoff_factor < 1, "The backoff factor must be < 1.0",
          state.backoff_factor);
  set_state(state);
}

// Laxer than the constructor, as in torch: a factor of 1 freezes the scale.
void LossScale::set_state(const GradScaler::StateDict& state) {
  require("scaler", state.scale >= 0 && std::isfinite(as_float(state.scale)),
          "The scale must be a positive float32", state.scale);
  require("scaler", state.growth_factor > 0, "The growth factor must be positive",
          state.growth_factor);
  require("scaler", state.backoff_factor > 0, "The backoff factor must be positive",
          state.backoff_factor);
  require("scaler", state.growth_interval > 0, "The growth interval must be positive",
          static_cast<double>(state.growth_interval));
  state_ = state;
  state_.scale = usable(state.scale);
}

bool LossScale::has_overflow(const void* optimizer) const {
  const auto found = records_.find(optimizer);
  return found != records_.end() && found->second.has_overflow;
}

at::Tensor LossScale::scale(const at::Tensor& loss) {
  for (auto& [optimizer, record] : records_) {
    record.is_old = true;
  }
  // A float32 tensor, not a number, so that a half-precision loss is widened before it can
  // overflow.
  at::Tensor scaled = loss.mul(at::scalar_tensor(state_.scale, at::kFloat));
  BackwardSteps::note_scaled(scaled);
  return scaled;
}

void LossScale::end_abandoned_iteration(const void* optimizer, bool is_step) {
  // A loop with several optimizers may scale a loss between one's `unscale` and its step.
  if (const auto found = records_.find(optimizer);
      found != records_.end() && found->second.is_old && (found->second.has_stepped || !is_step)) {
    update(std::nullopt);
    throw Error(error_text("scaler",
                           "unscale_() or step() has already been called on this optimizer "
                           "for an earlier loss, and update() was not called since. The scale has "
                           "been updated now; skip this batch. Call update() in every iteration."));
  }
}

double LossScale::sum_of_squares(const Gradients& gradients) const {
  return gradients.sum_of_squares(c10::str(" at the loss scale ", state_.scale)).item<double>();
}

void LossScale::unscale(const void* optimizer, const Gradients& gradients) {
  end_abandoned_iteration(optimizer, /*is_step=*/false);
  if (const auto found = records_.find(optimizer); found != records_.end()) {
    throw Error(error_text(
        "scaler",
        found->second.has_stepped
            ? "unscale_() is being called after step()."
            : "unscale_() has already been called on this optimizer since the last update()."));
  }
  if (gradients.has_dtype(at::kHalf)) {
    throw std::invalid_argument(error_text(
        "scaler",
        "Attempting to unscale FP16 gradients in place, where they would underflow. Keep the "
        "parameters in ",
        "fp32, or step a Shardine optimizer without unscale_() and let its max_grad_norm clip."));
  }
  gradients.scale(at::scalar_tensor(as_float(1 / state_.scale), at::kDouble));
  records_[optimizer].has_overflow = !std::isfinite(sum_of_squares(gradients));
}

std::optional<Unscaling> LossScale::prepare_step(const void* optimizer, const Gradients& gradients,
                                                 bool is_folded) {
  end_abandoned_iteration(optimizer, /*is_step=*/true);
  Unscaling unscaling;
  if (!records_.contains(optimizer) && is_folded) {
    const double squares = sum_of_squares(gradients);
    unscaling = {.factor = as_float(1 / state_.scale),
                 .sum_of_squares = squares,
                 .is_done = std::make_shared<bool>(false)};
    records_[optimizer] = {.has_overflow = !std::isfinite(squares * unscaling.factor),
                           .is_unscaled = unscaling.is_done};
  } else if (!records_.contains(optimizer)) {
    unscale(optimizer, gradients);
  }
  Record& record = records_.at(optimizer);
  if (std::exchange(record.has_stepped, true)) {
    throw Error(error_text("scaler", "step() has already been called since the last update()."));
  }
  return record.has_overflow ? std::nullopt : std::optional(unscaling);
}

void LossScale::finish_step(const void* optimizer, const Gradients& gradients) {
  if (const auto& is_unscaled = records_.at(optimizer).is_unscaled;
      is_unscaled && !std::exchange(*is_unscaled, true)) {
    gradients.scale(at::scalar_tensor(as_float(1 / state_.scale), at::kDouble));
  }
}

void LossScale::load(const GradScaler::StateDict& state) {
  set_state(state);
  records_.clear();
}

void LossScale::update(std::optional<double> new_scale) {
  if (new_scale) {
    GradScaler::StateDict state = state_;
    state.scale = *new_scale;
    set_state(state);
  } else if (records_.empty()) {
    throw Error(error_text(
        "scaler", "No inf checks were recorded prior to update. Call step() or unscale_() first."));
  } else if (std::ranges::any_of(records_,
                                 [](const auto& record) { return record.second.has_overflow; })) {
    state_.scale = usable(state_.scale * state_.backoff_factor);
    state_.growth_tracker = 0;
  } else if (++state_.growth_tracker >= state_.growth_interval) {
    const double grown = as_float(state_.scale * state_.growth_factor);
    state_.scale = std::isfinite(grown) ? grown : state_.scale;
    state_.growth_tracker = 0;
  }
  records_.clear();
}

}  // namespace shardine::detail
