#pragma once

#include <shardine/optim/rule.h>

namespace shardine::optim::rules {

/// By what Muon multiplies the learning rate of a matrix of A rows and B columns.
enum class AdjustLr : uint8_t {
  kOriginal,           ///< √max(1, A / B), which is the default
  kMatchRmsAdamW,      ///< 0.2 · √max(A, B), so that AdamW's learning rate suits it
  kSpectralUnclamped,  ///< √(A / B)
};
inline constexpr std::array<const char*, 4> kAdjustLrNames{"original", "match_rms_adamw",
                                                           "spectral_unclamped"};

/// Muon (Jordan et al., 2024), for matrices, with μ = `momentum`:
///
///   b ← μ·b + (1 − μ)·g,   d = b, or with `nesterov`  d = μ·b + (1 − μ)·g
///   p ← p · (1 − lr · weight_decay) − lr · adjustment · orthogonalized(d)
///
/// A step runs `update` twice. Without an adjustment it writes d in the place of the parameter.
/// With one, its gradient is the orthogonalized d.
template <typename S>
class Muon {
 public:
  static constexpr Traits kTraits{.name = "Muon",
                                  .state = {"momentum_buffer"},
                                  .contents = {Content::kMean},
                                  .counts_steps = false,
                                  .is_matrix_rule = true};

  struct Options {
    S lr = 1e-3;
    S weight_decay = 0.1;
    S momentum = 0.95;
    bool nesterov = true;
    std::array<S, 3> ns_coefficients = {3.4445, -4.775, 2.0315};
    S eps = 1e-7;
    int ns_steps = 5;
    std::optional<AdjustLr> adjust_lr_fn = std::nullopt;
    SHARDINE_STEP_OPTIONS;

    void each(const auto& visit) {
      visit("lr", lr, kLearningRate);
      visit("weight_decay", weight_decay, kNotNegative);
      visit("momentum", momentum, kNotNegative);
      visit("nesterov", nesterov, kAny);
      visit("ns_coefficients", ns_coefficients, kAny);
      visit("eps", eps, kEpsilon);
      visit("ns_steps", ns_steps, Bound{.high = 99});
      visit("adjust_lr_fn", adjust_lr_fn, Bound{.choices = kAdjustLrNames.data()});
    }
  };

  static Initial initial(const Options& /*options*/) { return {.state = {0}}; }

  /// The first of the progress's scalars is the adjustment, or 0.
  Muon(const Options& options, Progress& progress)
      : step_size_(options.lr * progress.scalars[0]),
        momentum_(options.momentum),
        decay_(options.weight_decay, options.lr, /*decoupled=*/true),
        nesterov_(options.nesterov),
        gives_direction_(progress.scalars[0] == 0) {}

  template <typename V>
  constexpr void update(V& param, V grad, State<V>& state) const {
    if (gives_direction_) {
      momentum_.add(state[0], grad);
      param = state[0];
      if (nesterov_) {
        momentum_.add(param, grad);
      }
    } else {
      decay_.apply(param, grad);
      param = param - (step_size_ * grad);
    }
  }

 private:
  S step_size_;
  Average<S> momentum_;
  Decay<S> decay_;
  bool nesterov_;
  bool gives_direction_;
};

}  // namespace shardine::optim::rules
