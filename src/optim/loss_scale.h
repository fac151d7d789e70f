#pragma once

#include "optim/gradients.h"
#include "optim/step.h"

#include <shardine/optim/grad_scaler.h>

#include <map>
#include <optional>

namespace shardine::detail {

/// The state and rules of a `GradScaler`, for both languages. Optimizers are known by address.
class LossScale {
 public:
  explicit LossScale(const GradScaler::StateDict& state);

  [[nodiscard]] const GradScaler::StateDict& state() const { return state_; }
  /// Throws for a bad value and changes nothing.
  void set_state(const GradScaler::StateDict& state);
  /// The same, and an iteration that has not ended is forgotten.
  void load(const GradScaler::StateDict& state);
  [[nodiscard]] at::Tensor scale(const at::Tensor& loss);

  /// Collective: checks the gradients and unscales them in place.
  void unscale(const void* optimizer, const Gradients& gradients);
  /// Collective: how the optimizer must unscale in its step, or nothing if it must not step. For
  /// one that cannot, `is_folded` is false and the gradients are unscaled here.
  std::optional<Unscaling> prepare_step(const void* optimizer, const Gradients& gradients,
                                        bool is_folded);
  /// Leaves the gradients unscaled, as torch does, if the step only read them so.
  void finish_step(const void* optimizer, const Gradients& gradients);
  /// Ends an iteration, and moves the scale or sets it.
  void update(std::optional<double> new_scale);
  [[nodiscard]] bool has_overflow(const void* optimizer) const;
  /// Whether nothing has happened since `update`.
  [[nodiscard]] bool is_between_iterations() const { return records_.empty(); }

 private:
  struct Record {
    bool has_overflow = false;
    bool has_stepped = false;
    std::shared_ptr<bool> is_unscaled = nullptr;  ///< null unless it was left to the step
    bool is_old = false;                          ///< a loss has been scaled since
  };

  /// If an error has kept the loop from its `update`, makes up for that and throws. Otherwise every
  /// later iteration would be refused.
  void end_abandoned_iteration(const void* optimizer, bool is_step);
  /// Collective. Ranks that differ in their scales disagree here.
  [[nodiscard]] double sum_of_squares(const Gradients& gradients) const;

  GradScaler::StateDict state_{};
  std::map<const void*, Record> records_;
};

}  // namespace shardine::detail
