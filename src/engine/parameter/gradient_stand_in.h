#pragma once

#include "engine/parameter/binding.h"

#include <ATen/core/Tensor.h>

namespace shardine::detail {

/// Lets `zero_grad` reach a gradient that is not reduced yet.
///
/// That gradient belongs to the unsharded parameter, which optimizers do not see. So between
/// backwards a stand-in for it is the `.grad` of the handle, and what was reduced earlier waits
/// here. Clearing the stand-in clears both.
class GradientStandIn {
 public:
  /// What the user has done to it. `kChanged` is an edit that cannot be applied to both parts.
  enum class Fate : uint8_t { kKept, kCleared, kChanged };

  GradientStandIn(Binding& binding, const at::Tensor& unsharded, const at::Tensor& unreduced);

  /// Takes it away. If it was kept, the handle has its reduced gradient again. `has_grown` says
  /// that autograd has just added to it, so that what was cleared cannot be told from what is new.
  [[nodiscard]] Fate remove(bool has_grown) const;

 private:
  [[nodiscard]] Fate fate() const;

  Binding& binding_;
  const at::Tensor& unsharded_;
  at::Tensor unreduced_;
  int64_t version_;
  /// Then a module that shows the unsharded parameter can clear it too.
  bool is_gradient_of_unsharded_;
  at::Tensor stand_in_;
  at::Tensor reduced_;
  std::string sample_;
};

}  // namespace shardine::detail
