// The norms of `Gradients`, across ranks and devices.

#include "comm/exchanges.h"
#include "compat/tensor.h"
#include "device/memory.h"
#include "optim/cpu/fused.h"
#include "optim/gradients.h"
#include "optim/grid/executor.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>

namespace shardine::detail {
namespace {

/// The p-norm as a fold over powers. NaN wins, as in torch.
struct Norm {
  double type;

  [[nodiscard]] bool is_power() const { return std::isfinite(type) && type != 0; }
  [[nodiscard]] double nothing() const { return type == -INFINITY ? INFINITY : 0; }
  [[nodiscard]] double raise(double norm) const { return is_power() ? std::pow(norm, type) : norm; }
  [[nodiscard]] double root(double power) const {
    return is_power() ? std::pow(power, 1 / type) : power;
  }
  double operator()(double a, double b) const {
    if (std::isfinite(type) || std::isnan(a) || std::isnan(b)) {
      return a + b;
    }
    return type > 0 ? std::max(a, b) : std::min(a, b);
  }
};

at::Tensor norm_by_aten(const at::Tensor& gradient, double type) {
  const c10::NoGradGuard no_grad;
  if (is_zero_tensor(gradient)) {
    return at::scalar_tensor(0, at::kDouble);
  }
  const at::Tensor values = gradient.is_sparse() ? gradient.coalesce().values() : gradient;
  return at::linalg_vector_norm(values, type, std::nullopt, false,
                                values.is_complex() ? at::kComplexDouble : at::kDouble);
}

}  // namespace

at::Tensor Gradients::local_sum_of_squares(size_t group, bool counts) const {
  thread_local std::vector<const at::Tensor*> fused;
  fused.clear();
  std::vector<const at::Tensor*> on_grid;
  std::vector<at::Tensor> sums;
  double on_host = 0;
  for (const Item& item : items_) {
    const at::Tensor& gradient = *item.gradient;
    if (item.group != group || item.counts != counts || !gradient.defined() ||
        gradient.numel() == 0) {
      continue;
    }
    if (has_kernel(gradient)) {
      fused.push_back(&gradient);
    } else if (gradient.device() == device_ && has_grid_kernel(gradient)) {
      on_grid.push_back(&gradient);
    } else if (const at::Tensor sum = norm_by_aten(gradient, 2).square(); sum.is_cpu()) {
      on_host += sum.item<double>();
    } else {
      sums.push_back(sum.to(device_));
    }
  }
  on_host += fused_sum_of_squares(fused);
  if (!on_grid.empty()) {
    sums.push_back(squares_on_grid(on_grid));
  }
  const PlainTensorScope plain;
  return sums.empty() ? at::scalar_tensor(on_host, at::device(device_).dtype(at::kDouble))
                      : at::stack(sums).sum().add(on_host);
}

at::Tensor Gradients::sum_of_squares(std::string_view condition) const {
  std::vector<at::Tensor> sums;
  for (const bool counts : {true, false}) {
    for (size_t group = 0; group < groups_.size(); ++group) {
      sums.push_back(local_sum_of_squares(group, counts));
    }
  }
  const PlainTensorScope plain;
  if (sums.empty()) {
    return at::scalar_tensor(0, at::kDouble);
  }
  if (groups_.size() == 1 && !groups_[0] && !stages_) {
    return sums[0];
  }
  // Replicas, and tensors that the user keeps out of sharding, count once. They should be alike on
  // all ranks, but can overflow on a single one: zero times their sum tells the others.
  const at::Tensor overflow = at::stack(sums).sum().mul(0);
  const Site site{"norm",
                  c10::str("the norm of gradients on ", device_.type(), condition),
                  {},
                  Site::Kind::kGradients};
  at::Tensor total;
  for (size_t index = 0; index < groups_.size(); ++index) {
    at::Tensor pair = at::stack({sums[index], overflow});
    if (const std::optional<Group>& group = groups_[index]) {
      pair = gather_small(group->communicator(), site, pair).sum(0);
    }
    total = total.defined() ? total.add(pair) : pair;
  }
  if (stages_) {
    total = gather_small(stages_->communicator(), site, total).sum(0);
  }
  return total[0].masked_fill(total[1].isnan().logical_and(total[0].isfinite()), INFINITY);
}

at::Tensor Gradients::rounded(const at::Tensor& norm) const {
  return norm.to(norm_dtype()).to(at::kDouble);
}

std::vector<double> Gradients::norms_by_parameter(size_t group, double type) const {
  const Norm norm{type};
  std::vector<double> powers;
  for (const Item& item : items_) {
    if (item.group == group) {
      const bool has_values = item.counts && item.gradient->defined() && item.gradient->numel() > 0;
      powers.push_back(has_values ? norm.raise(norm_by_aten(*item.gradient, type).item<double>())
                                  : norm.nothing());
    }
  }
  const std::optional<Group>& holders = groups_[group];
  const Site site{"norm",
                  c10::str("the norm of gradients, in ", powers.size(), " parts"),
                  {},
                  Site::Kind::kGradients};
  return holders ? fold_over(holders->communicator(), site, powers, norm) : powers;
}

at::Tensor Gradients::norm(double type) const {
  if (type == 2) {
    const at::Tensor sum = sum_of_squares();
    const PlainTensorScope plain;
    return rounded(sum.sqrt());
  }
  const Norm norm{type};
  double total = norm.nothing();
  for (size_t group = 0; group < groups_.size(); ++group) {
    for (const double power : norms_by_parameter(group, type)) {
      // torch takes the norm of the parameters' norms, which differs only for p = 0.
      total = norm(total, type == 0 ? static_cast<double>(power != 0) : power);
    }
  }
  bool has_any =
      std::ranges::any_of(items_, [](const Item& item) { return item.gradient->defined(); });
  if (stages_) {
    const Site site{"norm", "the norm of the gradients of all stages", {}, Site::Kind::kGradients};
    total = fold_over(stages_->communicator(), site, {total}, norm)[0];
    has_any = has_any || total != norm.nothing();
  }
  const PlainTensorScope plain;
  return rounded(
      at::scalar_tensor(has_any ? norm.root(total) : 0, at::device(device_).dtype(at::kDouble)));
}

}  // namespace shardine::detail
