#include "optim/loss_scale.h"

#include "comm/text.h"

#include <shardine/error.h>

#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <cmath>

namespace shardine::detail {
namespace {

/// The scale is a float32 in torch.
double as_float(double value) { return static_cast<float>(value); }

}  // namespace

void LossScale::set_state(const GradScaler::StateDict& state) {
  const auto require = [](bool holds, const char* rule, auto value) {
    if (!holds) {
      throw std::invalid_argument(error_text("scaler", rule, ", got ", value, "."));
    }
  };
  require(as_float(state.scale) > 0 && std::isfinite(as_float(state.scale)),
          "The scale must be a positive float32", state.scale);
  require(state.growth_factor > 1, "The growth factor must be > 1.0", state.growth_factor);
  require(state.backoff_factor > 0 && state.backoff_factor < 1,
          "The backoff factor must be < 1.0 and positive", state.backoff_factor);
  require(state.growth_interval > 0, "The growth interval must be positive", state.growth_interval);
  require(state.growth_tracker >= 0, "The growth tracker must not be negative",
          state.growth_tracker);
  state_ = state;
  state_.scale = as_float(state.scale);
}

at::Tensor LossScale::scale(const at::Tensor& loss) const {
  // A float32 tensor, not a number, so that a half-precision loss is widened before it can
  // overflow.
  return loss.mul(at::scalar_tensor(state_.scale, at::kFloat));
}

void LossScale::unscale(const void* optimizer, const Gradients& gradients) {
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
  gradients.scale(as_float(1 / state_.scale));
  records_[optimizer].has_overflow = !std::isfinite(gradients.sum_of_squares());
}

std::optional<Unscaling> LossScale::prepare_step(const void* optimizer, const Gradients& gradients,
                                                 bool is_folded) {
  Unscaling unscaling;
  if (!records_.contains(optimizer) && is_folded) {
    const double sum_of_squares = gradients.sum_of_squares();
    unscaling = {.factor = as_float(1 / state_.scale), .sum_of_squares = sum_of_squares};
    records_[optimizer].has_overflow = !std::isfinite(sum_of_squares * unscaling.factor);
  } else if (!records_.contains(optimizer)) {
    unscale(optimizer, gradients);
  }
  Record& record = records_.at(optimizer);
  if (std::exchange(record.has_stepped, true)) {
    throw Error(error_text("scaler", "step() has already been called since the last update()."));
  }
  return record.has_overflow ? std::nullopt : std::optional(unscaling);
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
    // Below the smallest normal float its inverse would overflow, and no step would ever run again.
    state_.scale = std::max<double>(as_float(state_.scale * state_.backoff_factor),
                                    std::numeric_limits<float>::min());
    state_.growth_tracker = 0;
  } else if (++state_.growth_tracker >= state_.growth_interval) {
    const double grown = as_float(state_.scale * state_.growth_factor);
    state_.scale = std::isfinite(grown) ? grown : state_.scale;
    state_.growth_tracker = 0;
  }
  records_.clear();
}

}  // namespace shardine::detail
