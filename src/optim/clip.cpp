#include <shardine/optim/clip.h>

#include "base/text.h"
#include "compat/leaves.h"
#include "device/memory.h"
#include "optim/backward_steps.h"
#include "optim/gradients.h"

#include <shardine/error.h>

#include <ATen/ops/scalar_tensor.h>

#include <cmath>

namespace shardine {
namespace detail {
namespace {

// Keeps a norm of zero from dividing by it.
constexpr double kNormEpsilon = 1e-6;

void check_gradients_are_kept(const Parameters& parameters) {
  if (BackwardSteps::exist() &&
      std::ranges::any_of(parameters.shards, has_gradient_sink, &Shard::local)) {
    refuse_clipping_in_backward();
  }
}

}  // namespace

double clip_factor(double norm, double max_norm) {
  const double factor = max_norm / (norm + kNormEpsilon);
  return factor > 1 ? 1 : factor;
}

at::Tensor clip_factor(const at::Tensor& norm, double max_norm) {
  const PlainTensorScope plain;
  return at::scalar_tensor(max_norm, norm.options()).div(norm.add(kNormEpsilon)).clamp_max(1);
}

at::Tensor clip_to_norm(const Gradients& gradients, double max_norm, double type,
                        bool error_if_nonfinite) {
  if (!(max_norm >= 0) || std::isnan(type)) {
    throw std::invalid_argument(
        error_text("clip", "expected a max_norm of 0 or more and a number for norm_type, got ",
                   max_norm, " and ", type, "."));
  }
  at::Tensor norm = gradients.norm(type);
  if (error_if_nonfinite && !std::isfinite(norm.item<double>())) {
    throw Error(error_text("clip", "the total norm of order ", type, " is non-finite (",
                           norm.item<double>(), "), so the gradients ",
                           "cannot be clipped. Skip this step, or pass error_if_nonfinite=False."));
  }
  gradients.scale(clip_factor(norm, max_norm));
  return norm;
}

}  // namespace detail

double clip_grad_norm_(const Parameters& parameters, double max_norm, const ClipOptions& options) {
  detail::check_gradients_are_kept(parameters);
  return detail::clip_to_norm(detail::Gradients(parameters.shards), max_norm, options.norm_type,
                              options.error_if_nonfinite)
      .item<double>();
}

void clip_grad_value_(const Parameters& parameters, double clip_value) {
  detail::check_gradients_are_kept(parameters);
  detail::Gradients(parameters.shards).clamp(clip_value);
}

}  // namespace shardine
