#pragma once

#include <shardine/optim/rule.h>

namespace shardine::optim::rules {

/// Averaged SGD (Polyak and Juditsky, 1992), with λ = `lambd`. η starts at `lr` and μ at 1:
///
///   p ← p · (1 − λ·η) − η·g,   a ← a + μ · (p − a)
///   η ← lr / (1 + λ · lr · t)^alpha,   μ ← 1 / max(1, t − t0)
template <typename S>
class ASGD {
 public:
  static constexpr Traits kTraits{
      .name = "ASGD", .state = {"ax"}, .contents = {Content::kWeights}, .scalars = {"eta", "mu"}};

  struct Options {
    S lr = 1e-2;
    S lambd = 1e-4;
    S alpha = 0.75;
    S t0 = 1e6;
    S weight_decay = 0;
    SHARDINE_STEP_OPTIONS;

    void each(const auto& visit) {
      visit("lr", lr, kLearningRate);
      visit("lambd", lambd, kNotNegative);
      visit("alpha", alpha, kNotNegative);
      visit("t0", t0, kAny);
      visit("weight_decay", weight_decay, kNotNegative);
    }
  };

  static Initial initial(const Options& options) {
    return {.state = {0}, .scalars = {options.lr, 1}};
  }

  ASGD(const Options& options, Progress& progress)
      : eta_(progress.scalars[0]),
        mu_(progress.scalars[1]),
        shrink_(1 - (options.lambd * eta_)),
        decay_(options.weight_decay) {
    progress.scalars = {
        value_of(options.lr / pow(1 + (options.lambd * options.lr * progress.step), options.alpha)),
        1 / std::fmax(1, progress.step - value_of(options.t0))};
  }

  template <typename V>
  constexpr void update(V& param, V grad, State<V>& state) const {
    V& average = state[0];
    decay_.apply(param, grad);
    param = (param * shrink_) - (eta_ * grad);
    average = mu_ == 1 ? param : average + (mu_ * (param - average));
  }

 private:
  double eta_;
  double mu_;
  S shrink_;
  Decay<S> decay_;
};

}  // namespace shardine::optim::rules
