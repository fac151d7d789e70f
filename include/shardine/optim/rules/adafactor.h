#pragma once

#include <shardine/optim/rule.h>

#include <utility>

namespace shardine::optim::rules {

/// Adafactor (Shazeer and Stern, 2018), as torch has it, with β = 1 − t^`beta2_decay`:
///
///   R ← β·R + (1 − β)·(the means of g² by row),   C likewise by column
///   u = g / √max(R·C / max(mean(R), ε₁), ε₁²),   α = max(ε₂, RMS(p)) · min(lr, 1 / √t)
///   p ← p · (1 − lr · weight_decay) − α · u / max(1, RMS(u) / d)
///
/// A vector keeps the average of g² itself. `update` is the last line, and its gradient is all of
/// the last term.
template <typename S>
class Adafactor {
 public:
  static constexpr Traits kTraits{
      .name = "Adafactor",
      .state = {"row_var", "col_var", "variance"},
      .contents = {Content::kRowFactor, Content::kColumnFactor, Content::kUnfactored},
      .is_matrix_rule = true};

  struct Options {
    S lr = 1e-2;
    S beta2_decay = -0.8;
    /// ε₁ and ε₂. The first is by default the machine epsilon of the weights' dtype.
    std::pair<std::optional<double>, double> eps = {std::nullopt, 1e-3};
    S d = 1;
    S weight_decay = 0;
    SHARDINE_STEP_OPTIONS;

    void each(const auto& visit) {
      visit("lr", lr, kLearningRate);
      visit("beta2_decay", beta2_decay, kAny);
      visit("eps", eps, kEpsilon);
      visit("d", d, Bound{.low = 1});
      visit("weight_decay", weight_decay, kNotNegative);
    }
    void check(const auto& refuse) const {
      if (!(beta2_decay <= 0)) {
        refuse("beta2_decay must not be positive, got ", beta2_decay);
      }
    }
  };

  static Initial initial(const Options& /*options*/) { return {.state = {0, 0, 0}}; }

  Adafactor(const Options& options, Progress& /*progress*/)
      : decay_(options.weight_decay, options.lr, /*decoupled=*/true) {}

  template <typename V>
  constexpr void update(V& param, V grad, State<V>& /*state*/) const {
    decay_.apply(param, grad);
    param = param - grad;
  }

 private:
  Decay<S> decay_;
};

}  // namespace shardine::optim::rules
