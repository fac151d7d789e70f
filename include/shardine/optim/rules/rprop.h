#pragma once

#include <shardine/optim/rule.h>

namespace shardine::optim::rules {

/// Rprop (Riedmiller and Braun, 1993), with (η⁻, η⁺) = `etas`. Each element has a step size s,
/// which starts at `lr` and stays within `step_sizes`. With g' the gradient of the step before:
///
///   s ← s·η⁺  if g·g' > 0;   s ← s·η⁻ and g ← 0  if g·g' < 0;   p ← p − s · sign(g)
template <typename S>
class Rprop {
 public:
  static constexpr Traits kTraits{.name = "Rprop", .state = {"prev", "step_size"}};

  struct Options {
    S lr = 1e-2;
    std::array<S, 2> etas = {0.5, 1.2};
    std::array<S, 2> step_sizes = {1e-6, 50};
    SHARDINE_STEP_OPTIONS;

    void each(const auto& visit) {
      visit("lr", lr, kLearningRate);
      visit("etas", etas, kAny);
      visit("step_sizes", step_sizes, kAny);
    }
    void check(const auto& refuse) const {
      if (const bool fits = 0 < etas[0] && etas[0] < 1 && 1 < etas[1]; !fits) {
        refuse("Invalid eta values: ", etas[0], ", ", etas[1],
               ". The first must lie between 0 and 1, the second above 1");
      }
      if (const bool fits = 0 <= step_sizes[0] && step_sizes[0] <= step_sizes[1]; !fits) {
        refuse("Invalid step size values: ", step_sizes[0], ", ", step_sizes[1],
               ". They must rise from 0");
      }
    }
  };

  static Initial initial(const Options& options) { return {.state = {0, options.lr}}; }

  Rprop(const Options& options, Progress& /*progress*/)
      : etas_(options.etas), limits_(options.step_sizes) {}

  template <typename V>
  constexpr void update(V& param, const V& grad, State<V>& state) const {
    V& previous = state[0];
    V& size = state[1];
    const V trend = grad * previous;
    size = minimum(maximum(size * by_sign(trend, etas_[0], 1, etas_[1]), limits_[0]), limits_[1]);
    previous = by_sign(trend, 0, grad, grad);
    param = param - (size * by_sign(previous, -1, 0, 1));
  }

 private:
  std::array<S, 2> etas_;
  std::array<S, 2> limits_;
};

}  // namespace shardine::optim::rules
