#pragma once

#include <shardine/optim/rule.h>

namespace shardine::optim::rules {

/// Adagrad (Duchi et al., 2011):
///
///   s ← s + g²,   p ← p − lr / (1 + (t − 1) · lr_decay) · g / (√s + eps)
template <typename S>
class Adagrad {
 public:
  static constexpr Traits kTraits{.name = "Adagrad", .state = {"sum"}};

  struct Options {
    S lr = 1e-2;
    S lr_decay = 0;
    S weight_decay = 0;
    S initial_accumulator_value = 0;
    S eps = 1e-10;
    SHARDINE_STEP_OPTIONS;

    void each(const auto& visit) {
      visit("lr", lr, kLearningRate);
      visit("lr_decay", lr_decay, kNotNegative);
      visit("weight_decay", weight_decay, kNotNegative);
      visit("initial_accumulator_value", initial_accumulator_value, kNotNegative);
      visit("eps", eps, kEpsilon);
    }
  };

  static Initial initial(const Options& options) {
    return {.state = {options.initial_accumulator_value},
            .sparse = options.weight_decay == 0 ? Sparse::kTouchedRows : Sparse::kRefused};
  }

  Adagrad(const Options& options, Progress& progress)
      : step_size_(options.lr / (1 + ((progress.step - 1) * options.lr_decay))),
        eps_(options.eps),
        decay_(options.weight_decay) {}

  template <typename V>
  constexpr void update(V& param, V grad, State<V>& state) const {
    V& sum = state[0];
    decay_.apply(param, grad);
    sum = sum + (grad * grad);
    param = param - (step_size_ * grad / (sqrt(sum) + eps_));
  }

 private:
  S step_size_;
  S eps_;
  Decay<S> decay_;
};

}  // namespace shardine::optim::rules
