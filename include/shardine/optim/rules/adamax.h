#pragma once

#include <shardine/optim/rule.h>

namespace shardine::optim::rules {

/// Adamax (Kingma and Ba, 2015):
///
///   m ← β₁·m + (1 − β₁)·g,   u ← max(β₂·u, |g| + eps),   p ← p − lr · m / ((1 − β₁ᵗ) · u)
template <typename S>
class Adamax {
 public:
  static constexpr Traits kTraits{.name = "Adamax",
                                  .state = {"exp_avg", "exp_inf"},
                                  .contents = {Content::kMean, Content::kSquares}};

  struct Options {
    S lr = 2e-3;
    std::array<S, 2> betas = {0.9, 0.999};
    S eps = 1e-8;
    S weight_decay = 0;
    SHARDINE_STEP_OPTIONS;

    void each(const auto& visit) {
      visit("lr", lr, kLearningRate);
      visit("betas", betas, kBeta);
      visit("eps", eps, kEpsilon);
      visit("weight_decay", weight_decay, kNotNegative);
    }
  };

  static Initial initial(const Options& /*options*/) { return {.state = {0, 0}}; }

  Adamax(const Options& options, Progress& progress)
      : step_size_(options.lr / (1 - pow(options.betas[0], progress.step))),
        beta2_(options.betas[1]),
        eps_(options.eps),
        first_(options.betas[0]),
        decay_(options.weight_decay) {}

  template <typename V>
  constexpr void update(V& param, V grad, State<V>& state) const {
    V& m = state[0];
    V& u = state[1];
    decay_.apply(param, grad);
    first_.add(m, grad);
    u = maximum(beta2_ * u, abs(grad) + eps_);
    param = param - (step_size_ * m / u);
  }

 private:
  S step_size_;
  S beta2_;
  S eps_;
  Average<S> first_;
  Decay<S> decay_;
};

}  // namespace shardine::optim::rules
