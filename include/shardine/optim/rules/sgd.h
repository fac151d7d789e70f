#pragma once

#include <shardine/optim/rule.h>

namespace shardine::optim::rules {

/// Stochastic gradient descent with momentum μ and dampening τ (Sutskever et al., 2013):
///
///   b ← μ·b + (1 − τ)·g, or g at first
///   p ← p − lr · b, or with `nesterov`  p ← p − lr · (g + μ·b)
template <typename S>
class SGD {
 public:
  static constexpr Traits kTraits{.name = "SGD",
                                  .state = {"momentum_buffer"},
                                  .contents = {Content::kMean},
                                  .counts_steps = false};

  struct Options {
    S lr = 1e-3;
    S momentum = 0;
    S dampening = 0;
    S weight_decay = 0;
    bool nesterov = false;
    SHARDINE_STEP_OPTIONS;

    void each(const auto& visit) {
      visit("lr", lr, kLearningRate);
      visit("momentum", momentum, kNotNegative);
      visit("dampening", dampening, kFraction);
      visit("weight_decay", weight_decay, kNotNegative);
      visit("nesterov", nesterov, kAny);
    }
    void check(const auto& refuse) const {
      if (nesterov && (momentum == 0 || dampening != 0)) {
        refuse("Nesterov momentum requires a momentum and zero dampening");
      }
    }
  };

  static Initial initial(const Options& options) {
    if (options.momentum != 0) {
      return {.state = {0}, .sparse = Sparse::kDense};
    }
    return {.state = {},
            .sparse = options.weight_decay == 0 ? Sparse::kTouchedRows : Sparse::kDense};
  }

  SGD(const Options& options, Progress& progress)
      : lr_(options.lr),
        momentum_(options.momentum),
        weight_of_grad_(progress.has_new_state ? S(1) : 1 - options.dampening),
        decay_(options.weight_decay),
        has_momentum_(value_of(options.momentum) != 0),
        nesterov_(options.nesterov) {}

  template <typename V>
  constexpr void update(V& param, V grad, State<V>& state) const {
    decay_.apply(param, grad);
    if (has_momentum_) {
      V& buffer = state[0];
      buffer = (momentum_ * buffer) + (weight_of_grad_ * grad);
      grad = nesterov_ ? grad + (momentum_ * buffer) : buffer;
    }
    param = param - (lr_ * grad);
  }

 private:
  S lr_;
  S momentum_;
  S weight_of_grad_;
  Decay<S> decay_;
  bool has_momentum_;
  bool nesterov_;
};

}  // namespace shardine::optim::rules
