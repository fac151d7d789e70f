#pragma once

#include "optim/update.h"

#include <shardine/shard.h>

#include <optional>
#include <vector>

namespace shardine::detail {

/// The gradients of some parameters, across ranks. Every rank must add the same parameters, with or
/// without a gradient. It borrows the tensors.
class Gradients {
 public:
  Gradients() = default;
  explicit Gradients(const std::vector<Shard>& shards);

  void clear();
  /// `group` holds the tensor, or is null if it is this rank's alone. Of the ranks that have the
  /// same rows, it `counts` on one.
  void add(const at::Tensor& gradient, const at::Tensor& parameter, const Group* group,
           bool counts);
  void add(const Shard& parameter);
  /// The model is a pipeline. Each rank of this group has other stages, and adds their parameters.
  void set_stages(const Group& stages) { stages_ = stages; }

  // norm.cpp. These return a double scalar: on an accelerator if any parameter is, and without
  // waiting for it.

  /// Collective: the sum of the squares of all elements. It is the same on all ranks, and finite
  /// only if every element of every replica is. Ranks must pass the same `condition`.
  [[nodiscard]] at::Tensor sum_of_squares(std::string_view condition = {}) const;
  /// Rounds a norm, once, to the precision of the parameters. That hides how they are sharded.
  [[nodiscard]] at::Tensor rounded(const at::Tensor& norm) const;
  /// Collective. Any other norm than the 2-norm waits for the device.
  [[nodiscard]] at::Tensor norm(double type) const;

  /// `factor` is a double scalar.
  void scale(const at::Tensor& factor) const;
  void clamp(double limit) const;
  [[nodiscard]] bool has_dtype(at::ScalarType dtype) const;
  /// Of the norm that torch would return.
  [[nodiscard]] at::ScalarType norm_dtype() const { return is_double_ ? at::kDouble : at::kFloat; }

 private:
  struct Item {
    const at::Tensor* gradient;
    size_t group;  ///< in `groups_`
    bool counts;
  };
  [[nodiscard]] at::Tensor local_sum_of_squares(size_t group, bool counts) const;
  [[nodiscard]] std::vector<double> norms_by_parameter(size_t group, double type) const;

  std::vector<Item> items_;
  std::vector<std::optional<Group>> groups_;
  std::optional<Group> stages_;
  at::Device device_ = at::kCPU;
  bool is_double_ = false;
};

// clip.cpp

/// The factor that clips gradients of this norm, as torch has it.
double clip_factor(double norm, double max_norm);
at::Tensor clip_factor(const at::Tensor& norm, double max_norm);

/// Collective: `clip_grad_norm_`.
at::Tensor clip_to_norm(const Gradients& gradients, double max_norm, double type,
                        bool error_if_nonfinite);

}  // namespace shardine::detail
