#pragma once

#include <shardine/optim/rules/adam.h>

namespace shardine::optim::rules {

/// AdamW (Loshchilov and Hutter, 2019):  p ← p · (1 − lr · weight_decay), and then Adam's step.
template <typename S>
class AdamW : public Adam<S> {
 public:
  static constexpr Traits kTraits{
      .name = "AdamW", .state = Adam<S>::kTraits.state, .contents = Adam<S>::kTraits.contents};

  struct Options {
    S lr = 1e-3;
    std::array<S, 2> betas = {0.9, 0.999};
    S eps = 1e-8;
    S weight_decay = 1e-2;
    bool amsgrad = false;
    SHARDINE_STEP_OPTIONS;

    void each(const auto& visit) {
      visit("lr", lr, kLearningRate);
      visit("betas", betas, kBeta);
      visit("eps", eps, kEpsilon);
      visit("weight_decay", weight_decay, kNotNegative);
      visit("amsgrad", amsgrad, kAny);
    }
  };

  AdamW(const Options& options, Progress& progress)
      : Adam<S>({.lr = options.lr,
                 .betas = options.betas,
                 .eps = options.eps,
                 .weight_decay = options.weight_decay,
                 .amsgrad = options.amsgrad,
                 .decoupled_weight_decay = true},
                progress) {}
};

}  // namespace shardine::optim::rules
