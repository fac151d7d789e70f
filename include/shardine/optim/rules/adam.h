#pragma once

#include <shardine/optim/rule.h>

namespace shardine::optim::rules {

/// Adam (Kingma and Ba, 2015), with (β₁, β₂) = `betas`:
///
///   m ← β₁·m + (1 − β₁)·g,   v ← β₂·v + (1 − β₂)·g²
///   p ← p − lr · m / (1 − β₁ᵗ) / (√(v / (1 − β₂ᵗ)) + eps)
///
/// With `amsgrad` (Reddi et al., 2018) the largest v so far takes the place of v in the last line.
template <typename S>
class Adam {
 public:
  static constexpr Traits kTraits{
      .name = "Adam",
      .state = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"},
      .contents = {Content::kMean, Content::kSquares, Content::kSquares}};

  struct Options {
    S lr = 1e-3;
    std::array<S, 2> betas = {0.9, 0.999};
    S eps = 1e-8;
    S weight_decay = 0;
    bool amsgrad = false;
    bool decoupled_weight_decay = false;
    SHARDINE_STEP_OPTIONS;

    void each(const auto& visit) {
      visit("lr", lr, kLearningRate);
      visit("betas", betas, kBeta);
      visit("eps", eps, kEpsilon);
      visit("weight_decay", weight_decay, kNotNegative);
      visit("amsgrad", amsgrad, kAny);
      visit("decoupled_weight_decay", decoupled_weight_decay, kAny);
    }
  };

  static Initial initial(const auto& options) {
    return {.state = {0, 0, options.amsgrad ? std::optional(0.0) : std::nullopt}};
  }

  Adam(const Options& options, Progress& progress)
      : step_size_(options.lr / (1 - pow(options.betas[0], progress.step))),
        correction_(1 / sqrt(1 - pow(options.betas[1], progress.step))),
        eps_(options.eps),
        first_(options.betas[0]),
        second_(options.betas[1]),
        decay_(options.weight_decay, options.lr, options.decoupled_weight_decay),
        amsgrad_(options.amsgrad) {}

  template <typename V>
  constexpr void update(V& param, V grad, State<V>& state) const {
    auto& [m, v, largest_v] = state;
    decay_.apply(param, grad);
    first_.add(m, grad);
    second_.add_square(v, grad);
    if (amsgrad_) {
      largest_v = maximum(largest_v, v);
    }
    param = param - (step_size_ * m / ((sqrt(amsgrad_ ? largest_v : v) * correction_) + eps_));
  }

 private:
  S step_size_;
  S correction_;
  S eps_;
  Average<S> first_;
  Average<S> second_;
  Decay<S> decay_;
  bool amsgrad_;
};

}  // namespace shardine::optim::rules
