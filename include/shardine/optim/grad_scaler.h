#pragma once

#include <shardine/optim/optimizer.h>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>

namespace shardine {

namespace detail {
class LossScale;
}  // namespace detail

struct GradScalerOptions {
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  /// How many steps without an overflow make the scale grow.
  int64_t growth_interval = 2000;
  bool enabled = true;
};

/// Dynamic loss scaling, as in `torch.amp.GradScaler`:
///
///   scaler.scale(loss).backward();
///   scaler.step(optimizer);
///   scaler.update();
///
/// On shards `unscale_` and `step` are collective, and all ranks agree on an overflow.
class GradScaler {
 public:
  struct StateDict {
    double scale;
    double growth_factor;
    double backoff_factor;
    int64_t growth_interval;
    int64_t growth_tracker;
  };

  explicit GradScaler(const GradScalerOptions& options = {});
  GradScaler(GradScaler&&) noexcept;
  GradScaler& operator=(GradScaler&&) noexcept;
  ~GradScaler();

  [[nodiscard]] at::Tensor scale(const at::Tensor& loss) const;

  /// Unscales the gradients in place. Only for code that reads them before the step.
  void unscale_(optim::Optimizer& optimizer);
  /// Steps unless a gradient overflowed, and returns whether it did. Either way the gradients
  /// are unscaled afterwards.
  bool step(optim::Optimizer& optimizer);

  /// The same for a stock `torch::optim` optimizer, which does not know that it has shards.
  void unscale_(const auto& optimizer, const Parameters& parameters) {
    unscale(&optimizer, parameters);
  }
  bool step(auto& optimizer, const Parameters& parameters) {
    const bool is_finite = may_step(&optimizer, parameters);
    if (is_finite) {
      optimizer.step();
    }
    return is_finite;
  }

  /// Adjusts the scale. Call it once all optimizers have stepped.
  void update();
  [[nodiscard]] double get_scale() const;
  [[nodiscard]] bool is_enabled() const { return scale_ != nullptr; }

  [[nodiscard]] StateDict state_dict() const;
  void load_state_dict(const StateDict& dict);

 private:
  void unscale(const void* optimizer, const Parameters& parameters);
  bool may_step(const void* optimizer, const Parameters& parameters);

  std::unique_ptr<detail::LossScale> scale_;  ///< null if not enabled
};

}  // namespace shardine
