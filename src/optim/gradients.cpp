#include "optim/gradients.h"

#include "base/text.h"
#include "compat/foreach.h"
#include "compat/tensor.h"
#include "sharding/shard_spec.h"

#include <ATen/OpMathType.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <unordered_set>

namespace shardine::detail {
namespace {

/// Autograd can leave zeros that have no memory.
bool is_writable(const at::Tensor& gradient) {
  return gradient.defined() && !is_zero_tensor(gradient);
}

}  // namespace

Gradients::Gradients(const std::vector<Shard>& shards) {
  // LibTorch lists a tied parameter under each of its names.
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const Shard& shard : shards) {
    if (seen.insert(shard.local().unsafeGetTensorImpl()).second) {
      add(shard);
    }
  }
}

void Gradients::clear() {
  items_.clear();
  groups_.clear();
  stages_.reset();
  device_ = at::kCPU;
  is_double_ = false;
}

void Gradients::add(const at::Tensor& gradient, const at::Tensor& parameter, const Group* group,
                    bool counts) {
  group = group != nullptr && group->size() > 1 ? group : nullptr;
  const auto found = std::ranges::find_if(groups_, [&](const std::optional<Group>& known) {
    return group != nullptr ? known == *group : !known;
  });
  items_.push_back({.gradient = &gradient,
                    .group = static_cast<size_t>(found - groups_.begin()),
                    .counts = counts});
  if (found == groups_.end()) {
    groups_.push_back(group != nullptr ? std::optional(*group) : std::nullopt);
  }
  device_ = device_.is_cpu() ? parameter.device() : device_;
  is_double_ = is_double_ || c10::toRealValueType(parameter.scalar_type()) == at::kDouble;
}

void Gradients::add(const Shard& parameter) {
  const Group& group = parameter.group();
  add(parameter.local().grad(), parameter.local(), &group,
      parameter.spec().replica_group().index() == 0);
}

void Gradients::scale(const at::Tensor& factor) const {
  const c10::NoGradGuard no_grad;
  std::optional<double> on_host;
  std::vector<at::Tensor> beside_it;
  for (const Item& item : items_) {
    const at::Tensor& gradient = *item.gradient;
    if (!is_writable(gradient)) {
      continue;
    }
    if (!factor.is_cpu() && gradient.device() == factor.device() &&
        gradient.scalar_type() == at::kFloat) {
      beside_it.push_back(gradient);
    } else if (!factor.is_cpu() && gradient.device() == factor.device()) {
      // In the precision of a multiplication by a number.
      gradient.copy_(gradient.to(at::toOpMathType(gradient.scalar_type())).mul(factor));
    } else if (on_host = on_host ? *on_host : factor.item<double>(); *on_host != 1) {
      gradient.mul_(*on_host);
    }
  }
  if (!beside_it.empty()) {
    foreach_mul_(beside_it, factor.to(at::kFloat));
  }
}

void Gradients::clamp(double limit) const {
  if (!(limit >= 0)) {
    throw std::invalid_argument(
        error_text("clip", "clip_value must not be negative, got ", limit, "."));
  }
  for (const Item& item : items_) {
    if (item.gradient->defined() && (item.gradient->is_complex() || item.gradient->is_sparse())) {
      throw std::invalid_argument(error_text(
          "clip", "complex and sparse gradients cannot be clipped by value. Clip by norm."));
    }
  }
  const c10::NoGradGuard no_grad;
  for (const Item& item : items_) {
    if (is_writable(*item.gradient)) {
      item.gradient->clamp_(-limit, limit);
    }
  }
}

bool Gradients::has_dtype(at::ScalarType dtype) const {
  return std::ranges::any_of(items_, [&](const Item& item) {
    return item.gradient->defined() && item.gradient->scalar_type() == dtype;
  });
}

}  // namespace shardine::detail
