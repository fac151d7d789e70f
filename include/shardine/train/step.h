#pragma once

#include <shardine/optim/optimizer.h>

#include <ATen/core/Tensor.h>

#include <map>
#include <optional>
#include <string>

namespace shardine {

namespace detail {
class Stepper;
}  // namespace detail

/// Means over all ranks, by name.
using Metrics = std::map<std::string, double>;

/// A loss over things whose number varies, such as tokens that are not padding. The Trainer divides
/// by the count of all ranks and micro-batches. A plain tensor is a mean over the batch's samples.
struct SummedLoss {
  at::Tensor sum;
  double count;
};

/// What a step function can ask and do.
class Step {
 public:
  [[nodiscard]] bool is_training() const;
  /// Of several optimizers, the index of the one whose loss is wanted.
  [[nodiscard]] size_t turn() const;

  /// Adds to a metric. `mean` is over `count` things, or else over the batch's samples. In
  /// validation the name gets "val_" before it. A step that returns a loss may not log under that
  /// loss's name: "loss", or "loss_0" and so on with several optimizers.
  void log(const std::string& name, double mean, std::optional<double> count = {}) const;
  void log(const std::string& name, const at::Tensor& mean, std::optional<double> count = {}) const;

  // For a step function that returns nothing, and optimizes by itself.

  /// `loss` is a mean over the batch's samples. This scales it, and weighs an uneven batch.
  void backward(const at::Tensor& loss, bool retain_graph = false) const;
  /// Unscales, clips, steps and drops the gradients. False if an overflow made it skip the update.
  bool step(optim::Optimizer& optimizer) const;

 private:
  friend class detail::Stepper;
  explicit Step(detail::Stepper& stepper) : stepper_(&stepper) {}

  detail::Stepper* stepper_;
};

}  // namespace shardine
