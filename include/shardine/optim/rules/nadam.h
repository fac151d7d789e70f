#pragma once

#include <shardine/optim/rule.h>

namespace shardine::optim::rules {

/// NAdam (Dozat, 2016), with Adam's moments m and v, and ψ = `momentum_decay`:
///
///   μₜ = β₁ · (1 − ½ · 0.96^(t·ψ))
///   m̂ = μₜ₊₁ · m / (1 − μ₁⋯μₜ₊₁) + (1 − μₜ) · g / (1 − μ₁⋯μₜ)
///   p ← p − lr · m̂ / (√(v / (1 − β₂ᵗ)) + eps)
template <typename S>
class NAdam {
 public:
  static constexpr Traits kTraits{.name = "NAdam",
                                  .state = {"exp_avg", "exp_avg_sq"},
                                  .contents = {Content::kMean, Content::kSquares},
                                  .scalars = {"mu_product"}};

  struct Options {
    S lr = 2e-3;
    std::array<S, 2> betas = {0.9, 0.999};
    S eps = 1e-8;
    S weight_decay = 0;
    S momentum_decay = 4e-3;
    bool decoupled_weight_decay = false;
    SHARDINE_STEP_OPTIONS;

    void each(const auto& visit) {
      visit("lr", lr, kLearningRate);
      visit("betas", betas, kBeta);
      visit("eps", eps, kEpsilon);
      visit("weight_decay", weight_decay, kNotNegative);
      visit("momentum_decay", momentum_decay, kNotNegative);
      visit("decoupled_weight_decay", decoupled_weight_decay, kAny);
    }
  };

  static Initial initial(const Options& /*options*/) { return {.state = {0, 0}, .scalars = {1}}; }

  NAdam(const Options& options, ProgressOf<S>& progress)
      : correction_(1 / sqrt(1 - pow(options.betas[1], progress.step))),
        eps_(options.eps),
        first_(options.betas[0]),
        second_(options.betas[1]),
        decay_(options.weight_decay, options.lr, options.decoupled_weight_decay) {
    const auto mu = [&](double step) -> S {
      return options.betas[0] * (1 - (0.5 * pow(S(0.96), step * options.momentum_decay)));
    };
    const S product = progress.scalars[0] * mu(progress.step);
    const S next = mu(progress.step + 1);
    step_of_grad_ = options.lr * (1 - mu(progress.step)) / (1 - product);
    step_of_m_ = options.lr * next / (1 - (product * next));
    progress.scalars[0] = product;
  }

  template <typename V>
  constexpr void update(V& param, V grad, State<V>& state) const {
    V& m = state[0];
    V& v = state[1];
    decay_.apply(param, grad);
    first_.add(m, grad);
    second_.add_square(v, grad);
    param =
        param - (((step_of_grad_ * grad) + (step_of_m_ * m)) / ((sqrt(v) * correction_) + eps_));
  }

 private:
  S step_of_grad_ = 0;
  S step_of_m_ = 0;
  S correction_;
  S eps_;
  Average<S> first_;
  Average<S> second_;
  Decay<S> decay_;
};

}  // namespace shardine::optim::rules
