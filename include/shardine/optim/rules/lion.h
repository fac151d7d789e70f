#pragma once

#include <shardine/optim/rule.h>

namespace shardine::optim::rules {

/// Lion (Chen et al., 2023), with (β₁, β₂) = `betas`:
///
///   p ← p · (1 − lr · weight_decay) − lr · sign(β₁·m + (1 − β₁)·g),   m ← β₂·m + (1 − β₂)·g
template <typename S>
class Lion {
 public:
  static constexpr Traits kTraits{
      .name = "Lion", .state = {"exp_avg"}, .contents = {Content::kMean}, .counts_steps = false};

  struct Options {
    S lr = 1e-4;
    std::array<S, 2> betas = {0.9, 0.99};
    S weight_decay = 0;
    SHARDINE_STEP_OPTIONS;

    void each(const auto& visit) {
      visit("lr", lr, kLearningRate);
      visit("betas", betas, kBeta);
      visit("weight_decay", weight_decay, kNotNegative);
    }
  };

  static Initial initial(const Options& /*options*/) { return {.state = {0}}; }

  Lion(const Options& options, Progress& /*progress*/)
      : lr_(options.lr),
        ahead_(options.betas[0]),
        momentum_(options.betas[1]),
        decay_(options.weight_decay, options.lr, /*decoupled=*/true) {}

  template <typename V>
  constexpr void update(V& param, V grad, State<V>& state) const {
    decay_.apply(param, grad);
    V direction = state[0];
    ahead_.add(direction, grad);
    param = param - (lr_ * by_sign(direction, V(-1), V(0), V(1)));
    momentum_.add(state[0], grad);
  }

 private:
  S lr_;
  Average<S> ahead_;
  Average<S> momentum_;
  Decay<S> decay_;
};

}  // namespace shardine::optim::rules
