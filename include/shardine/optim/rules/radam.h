#pragma once

#include <shardine/optim/rule.h>

namespace shardine::optim::rules {

/// RAdam (Liu et al., 2020), with Adam's moments m and v, and m̂ = m / (1 − β₁ᵗ):
///
///   ρ∞ = 2 / (1 − β₂) − 1,   ρ = ρ∞ − 2t · β₂ᵗ / (1 − β₂ᵗ)
///   r = √((ρ − 4)(ρ − 2)·ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)·ρ))
///   p ← p − lr · m̂ · r · √(1 − β₂ᵗ) / (√v + eps)  once ρ > 5, and  p ← p − lr · m̂  before
template <typename S>
class RAdam {
 public:
  static constexpr Traits kTraits{.name = "RAdam",
                                  .state = {"exp_avg", "exp_avg_sq"},
                                  .contents = {Content::kMean, Content::kSquares}};

  struct Options {
    S lr = 1e-3;
    std::array<S, 2> betas = {0.9, 0.999};
    S eps = 1e-8;
    S weight_decay = 0;
    bool decoupled_weight_decay = false;
    SHARDINE_STEP_OPTIONS;

    void each(const auto& visit) {
      visit("lr", lr, kLearningRate);
      visit("betas", betas, kBeta);
      visit("eps", eps, kEpsilon);
      visit("weight_decay", weight_decay, kNotNegative);
      visit("decoupled_weight_decay", decoupled_weight_decay, kAny);
    }
  };

  static Initial initial(const Options& /*options*/) { return {.state = {0, 0}}; }

  RAdam(const Options& options, Progress& progress)
      : step_size_(options.lr / (1 - pow(options.betas[0], progress.step))),
        eps_(options.eps),
        first_(options.betas[0]),
        second_(options.betas[1]),
        decay_(options.weight_decay, options.lr, options.decoupled_weight_decay) {
    const S power = pow(options.betas[1], progress.step);
    const S limit = (2 / (1 - options.betas[1])) - 1;
    const S rho = limit - (2 * progress.step * power / (1 - power));
    is_adaptive_ = value_of(rho) > 5;
    if (is_adaptive_) {
      step_size_ = step_size_ * sqrt((rho - 4) * (rho - 2) * limit /
                                     ((limit - 4) * (limit - 2) * rho) * (1 - power));
    }
  }

  template <typename V>
  constexpr void update(V& param, V grad, State<V>& state) const {
    V& m = state[0];
    V& v = state[1];
    decay_.apply(param, grad);
    first_.add(m, grad);
    second_.add_square(v, grad);
    param = param - (is_adaptive_ ? step_size_ * m / (sqrt(v) + eps_) : step_size_ * m);
  }

 private:
  S step_size_;
  S eps_;
  Average<S> first_;
  Average<S> second_;
  Decay<S> decay_;
  bool is_adaptive_ = false;
};

}  // namespace shardine::optim::rules
