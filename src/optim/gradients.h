#pragma once

#include "optim/update.h"

#include <shardine/shard.h>

#include <span>
#include <vector>

namespace shardine::detail {

/// The gradients of some parameters, across ranks. Every rank must add the same parameters, with or
/// without a gradient. It borrows the tensors.
class Gradients {
 public:
  Gradients() = default;
  explicit Gradients(const std::vector<Shard>& shards);

  void clear();
  /// `cut_over` are the groups whose ranks each hold another part of the tensor.
  void add(const at::Tensor& gradient, at::ScalarType dtype, std::span<const Group> cut_over);
  void add(const Shard& parameter);

  /// Collective: the sum of the squares of all elements, in double. It is the same on all ranks,
  /// and finite only if every element is.
  [[nodiscard]] double sum_of_squares() const;
  /// Rounds a norm, once, to the precision of the parameters. That hides how they are cut.
  [[nodiscard]] double rounded(double norm) const;
  /// Collective.
  [[nodiscard]] double norm(double type) const;

  void scale(double factor) const;
  void clamp(double limit) const;
  [[nodiscard]] bool has_dtype(at::ScalarType dtype) const;
  /// Of the norm that torch would return.
  [[nodiscard]] at::ScalarType norm_dtype() const { return is_double_ ? at::kDouble : at::kFloat; }

 private:
  struct Item {
    const at::Tensor* gradient;
    size_t cut;  ///< in `cuts_`
  };
  [[nodiscard]] double local_sum_of_squares(size_t cut) const;
  [[nodiscard]] std::vector<double> norms_by_parameter(size_t cut, double type) const;

  std::vector<Item> items_;
  std::vector<std::vector<Group>> cuts_;
  bool is_double_ = false;
};

/// The factor that clips gradients of this norm, as torch has it.
double clip_factor(double norm, double max_norm);

/// Collective: `clip_grad_norm_`.
double clip_to_norm(const Gradients& gradients, double max_norm, double type,
                    bool error_if_nonfinite);

}  // namespace shardine::detail
