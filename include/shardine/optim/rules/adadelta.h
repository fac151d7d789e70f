#pragma once

#include <shardine/optim/rule.h>

namespace shardine::optim::rules {

/// Adadelta (Zeiler, 2012), with ρ = `rho`:
///
///   v ← ρ·v + (1 − ρ)·g²,   Δ = √((u + eps) / (v + eps)) · g
///   u ← ρ·u + (1 − ρ)·Δ²,   p ← p − lr · Δ
template <typename S>
class Adadelta {
 public:
  static constexpr Traits kTraits{.name = "Adadelta",
                                  .state = {"square_avg", "acc_delta"},
                                  .contents = {Content::kSquares, Content::kSquares}};

  struct Options {
    S lr = 1;
    S rho = 0.9;
    S eps = 1e-6;
    S weight_decay = 0;
    SHARDINE_STEP_OPTIONS;

    void each(const auto& visit) {
      visit("lr", lr, kLearningRate);
      visit("rho", rho, kFraction);
      visit("eps", eps, kEpsilon);
      visit("weight_decay", weight_decay, kNotNegative);
    }
  };

  static Initial initial(const Options& /*options*/) { return {.state = {0, 0}}; }

  Adadelta(const Options& options, Progress& /*progress*/)
      : lr_(options.lr), eps_(options.eps), average_(options.rho), decay_(options.weight_decay) {}

  template <typename V>
  constexpr void update(V& param, V grad, State<V>& state) const {
    V& v = state[0];
    V& u = state[1];
    decay_.apply(param, grad);
    average_.add_square(v, grad);
    const V delta = sqrt((u + eps_) / (v + eps_)) * grad;
    average_.add_square(u, delta);
    param = param - (lr_ * delta);
  }

 private:
  S lr_;
  S eps_;
  Average<S> average_;
  Decay<S> decay_;
};

}  // namespace shardine::optim::rules
