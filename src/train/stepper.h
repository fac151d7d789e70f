#pragma once

// Note [Weighing losses]
// A step's gradient is that of the mean over everything that all ranks count in all its batches.
// That total is known only after the last forward, so each backward is weighed as if all batches
// counted as much as the first, and the gradients are corrected once if they did not. With even
// batches every factor is 1 / accumulate, and the bits are those of a plain loop.

#include "train/feed.h"
#include "train/means.h"

#include <shardine/detail/task.h>

#include <set>

namespace shardine::detail {

/// Runs step functions, with autocast, loss scaling and the optimizers.
class Stepper {
 public:
  Stepper(const Setting& setting, std::vector<optim::Optimizer*> optimizers);

  /// Collective: the step of that number. It returns how much all ranks counted.
  double train(int64_t number, std::span<const Share> shares, bool is_manual);
  /// The next step measures each optimizer's gradient norm, before clipping, for `take_norms`.
  void measure_norms() { measures_norms_ = true; }
  Metrics take_norms() { return std::exchange(norms_, {}); }
  /// Runs a step function with no gradients; the second also adds the loss of each turn to the
  /// means.
  StepResult infer(const Share& share);
  void evaluate(const Share& share);

  [[nodiscard]] GradScaler& scaler() { return scaler_; }
  [[nodiscard]] Means& means() { return means_; }

 private:
  friend class shardine::Step;
  struct Logged {
    std::string name;
    at::Tensor value;
    double factor;  ///< turns it into a sum
    double count;
    bool is_users = false;  ///< from `Step::log`
  };

  StepResult call(const Share& share);
  [[nodiscard]] size_t turn_count() const;
  /// Those of this turn; in a manual step, all.
  [[nodiscard]] std::span<optim::Optimizer* const> active_optimizers() const;
  [[nodiscard]] bool steps_in_backward() const;
  [[nodiscard]] std::string name_of_loss(size_t turn) const;
  Logged loss_of(const StepResult& result) const;
  double take_turn(std::span<const Share> shares);
  /// Ends a turn. The gradients lack `correction`, and nothing was counted if there is none.
  void update_all(std::optional<double> correction);
  void backward(const at::Tensor& loss, double weight, bool retain_graph);
  /// Collective: reads what was logged, and throws if a loss is not finite on any rank.
  void check_losses();
  bool update(optim::Optimizer& optimizer);
  void measure_norm(const optim::Optimizer& optimizer);
  void update_scale();
  void require_manual(const char* method) const;

  const Setting& setting_;
  std::vector<optim::Optimizer*> optimizers_;
  GradScaler scaler_;
  Means means_;
  bool is_training_ = false;
  bool is_manual_ = false;
  int64_t number_ = 0;
  size_t turn_ = 0;
  const Share* share_ = nullptr;
  /// Tensors, which are read only once the backward is queued.
  std::vector<Logged> logged_;
  std::vector<at::Tensor> unchecked_losses_;
  std::set<const optim::Optimizer*> stepped_;
  bool measures_norms_ = false;
  Metrics norms_;
  bool has_overflow_in_repeat_ = false;
};

}  // namespace shardine::detail
