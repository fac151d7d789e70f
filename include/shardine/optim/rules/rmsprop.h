#pragma once

#include <shardine/optim/rule.h>

namespace shardine::optim::rules {

/// RMSprop (Tieleman and Hinton, 2012; centered: Graves, 2013), with α = `alpha`, μ = `momentum`:
///
///   v ← α·v + (1 − α)·g²,   a ← α·a + (1 − α)·g  if `centered`, else 0
///   b ← μ·b + g / (√(v − a²) + eps),   p ← p − lr · b
template <typename S>
class RMSprop {
 public:
  static constexpr Traits kTraits{.name = "RMSprop",
                                  .state = {"square_avg", "momentum_buffer", "grad_avg"},
                                  .contents = {Content::kSquares, Content::kMean, Content::kMean}};

  struct Options {
    S lr = 1e-2;
    S alpha = 0.99;
    S eps = 1e-8;
    S weight_decay = 0;
    S momentum = 0;
    bool centered = false;
    SHARDINE_STEP_OPTIONS;

    void each(const auto& visit) {
      visit("lr", lr, kLearningRate);
      visit("alpha", alpha, kFraction);
      visit("eps", eps, kEpsilon);
      visit("weight_decay", weight_decay, kNotNegative);
      visit("momentum", momentum, kNotNegative);
      visit("centered", centered, kAny);
    }
    void check(const auto& refuse) const {
      if (centered && state_dtype) {
        refuse("`centered` subtracts two of its averages, so they cannot have a state_dtype");
      }
    }
  };

  static Initial initial(const Options& options) {
    const auto zero_if = [](bool kept) { return kept ? std::optional(0.0) : std::nullopt; };
    return {.state = {0, zero_if(options.momentum > 0), zero_if(options.centered)}};
  }

  RMSprop(const Options& options, Progress& /*progress*/)
      : lr_(options.lr),
        eps_(options.eps),
        momentum_(options.momentum),
        average_(options.alpha),
        decay_(options.weight_decay),
        has_momentum_(value_of(options.momentum) > 0),
        centered_(options.centered) {}

  template <typename V>
  constexpr void update(V& param, V grad, State<V>& state) const {
    auto& [v, buffer, mean] = state;
    decay_.apply(param, grad);
    average_.add_square(v, grad);
    if (centered_) {
      average_.add(mean, grad);
    }
    V direction = grad / (sqrt(centered_ ? v - (mean * mean) : v) + eps_);
    if (has_momentum_) {
      direction = buffer = (momentum_ * buffer) + direction;
    }
    param = param - (lr_ * direction);
  }

 private:
  S lr_;
  S eps_;
  S momentum_;
  Average<S> average_;
  Decay<S> decay_;
  bool has_momentum_;
  bool centered_;
};

}  // namespace shardine::optim::rules
