#include "optim/gradients.h"

#include "comm/communicator.h"
#include "optim/cpu/fused.h"

#include <shardine/optim/clip.h>

#include <ATen/ops/linalg_vector_norm.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_set>

namespace shardine {
namespace detail {
namespace {

/// Collective: each rank's `values`, folded in the order of ranks.
template <typename Fold>
std::vector<double> fold_over(const Group& group, const std::vector<double>& values,
                              const Fold& fold) {
  const Site site{"norm", c10::str("the norm of gradients, in ", values.size(), " parts")};
  std::vector<double> result;
  for (const std::string& body : group.communicator().meet(site, pack(values))) {
    std::vector<double> theirs = unpack<double>(body);
    for (size_t i = 0; i < result.size(); ++i) {
      theirs[i] = fold(result[i], theirs[i]);
    }
    result = std::move(theirs);
  }
  return result;
}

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

/// Autograd can leave zeros that have no memory.
bool is_writable(const at::Tensor& gradient) {
  return gradient.defined() && !gradient._is_zerotensor();
}

double norm_by_aten(const at::Tensor& gradient, double type) {
  const c10::NoGradGuard no_grad;
  if (gradient._is_zerotensor()) {
    return 0;
  }
  const at::Tensor values = gradient.is_sparse() ? gradient.coalesce().values() : gradient;
  return at::linalg_vector_norm(values, type, std::nullopt, false,
                                values.is_complex() ? at::kComplexDouble : at::kDouble)
      .item<double>();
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
  cuts_.clear();
  is_double_ = false;
}

void Gradients::add(const at::Tensor& gradient, at::ScalarType dtype,
                    std::span<const Group> cut_over) {
  const auto cut = std::ranges::find_if(
      cuts_, [&](const auto& groups) { return std::ranges::equal(groups, cut_over); });
  items_.push_back({.gradient = &gradient, .cut = static_cast<size_t>(cut - cuts_.begin())});
  if (cut == cuts_.end()) {
    cuts_.emplace_back(cut_over.begin(), cut_over.end());
  }
  is_double_ = is_double_ || c10::toRealValueType(dtype) == at::kDouble;
}

void Gradients::add(const Shard& parameter) {
  const bool is_cut = parameter.group().size() > 1 && !parameter.shape().empty();
  add(parameter.local().grad(), parameter.local().scalar_type(),
      {&parameter.group(), is_cut ? 1U : 0U});
}

double Gradients::local_sum_of_squares(size_t cut) const {
  thread_local std::vector<const at::Tensor*> fused;
  fused.clear();
  double sum = 0;
  for (const Item& item : items_) {
    if (item.cut != cut || !item.gradient->defined()) {
      continue;
    }
    if (has_kernel(*item.gradient)) {
      fused.push_back(item.gradient);
    } else {
      sum += std::pow(norm_by_aten(*item.gradient, 2), 2);
    }
  }
  return sum + fused_sum_of_squares(fused);
}

double Gradients::sum_of_squares() const {
  std::vector<double> sums;
  sums.reserve(cuts_.size());
  for (size_t cut = 0; cut < cuts_.size(); ++cut) {
    sums.push_back(local_sum_of_squares(cut));
  }
  // Tensors that are not cut count once. They should be alike on all ranks, but one that the user
  // keeps out of sharding can overflow on a single rank: zero times it tells the others.
  const double overflow = 0 * std::accumulate(sums.begin(), sums.end(), 0.0);
  double total = 0;
  for (size_t cut = 0; cut < cuts_.size(); ++cut) {
    double sum = sums[cut];
    for (const Group& group : cuts_[cut]) {
      const std::vector<double> folded = fold_over(group, {sum, overflow}, std::plus());
      sum = std::isnan(folded[1]) && std::isfinite(folded[0]) ? INFINITY : folded[0];
    }
    total += sum;
  }
  return total;
}

double Gradients::rounded(double norm) const {
  return is_double_ ? norm : static_cast<float>(norm);
}

std::vector<double> Gradients::norms_by_parameter(size_t cut, double type) const {
  const Norm norm{type};
  std::vector<double> powers;
  for (const Item& item : items_) {
    if (item.cut == cut) {
      const bool has_values = item.gradient->defined() && item.gradient->numel() > 0;
      powers.push_back(has_values ? norm.raise(norm_by_aten(*item.gradient, type))
                                  : norm.nothing());
    }
  }
  for (const Group& group : cuts_[cut]) {
    powers = fold_over(group, powers, norm);
  }
  return powers;
}

double Gradients::norm(double type) const {
  if (type == 2) {
    return rounded(std::sqrt(sum_of_squares()));
  }
  const Norm norm{type};
  double total = norm.nothing();
  for (size_t cut = 0; cut < cuts_.size(); ++cut) {
    for (const double power : norms_by_parameter(cut, type)) {
      // torch takes the norm of the parameters' norms, which differs only for p = 0.
      total = norm(total, type == 0 ? static_cast<double>(power != 0) : power);
    }
  }
  const bool has_any =
      std::ranges::any_of(items_, [](const Item& item) { return item.gradient->defined(); });
  return has_any ? rounded(norm.root(total)) : 0;
}

void Gradients::scale(double factor) const {
  const c10::NoGradGuard no_grad;
  for (const Item& item : items_) {
    if (is_writable(*item.gradient) && factor != 1) {
      item.gradient->mul_(factor);
    }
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

double clip_factor(double norm, double max_norm) {
  const double factor = max_norm / (norm + 1e-6);
  return factor > 1 ? 1 : factor;
}

double clip_to_norm(const Gradients& gradients, double max_norm, double type,
                    bool error_if_nonfinite) {
  if (!(max_norm >= 0) || std::isnan(type)) {
    throw std::invalid_argument(
        error_text("clip", "expected a max_norm of 0 or more and a number for norm_type, got ",
                   max_norm, " and ", type, "."));
  }
  const double norm = gradients.norm(type);
  if (error_if_nonfinite && !std::isfinite(norm)) {
    throw Error(error_text("clip", "the total norm of order ", type, " is non-finite (", norm,
                           "), so the gradients ",
                           "cannot be clipped. Skip this step, or pass error_if_nonfinite=False."));
  }
  gradients.scale(clip_factor(norm, max_norm));
  return norm;
}

}  // namespace detail

double clip_grad_norm_(const Parameters& parameters, double max_norm, const ClipOptions& options) {
  return detail::clip_to_norm(detail::Gradients(parameters.shards), max_norm, options.norm_type,
                              options.error_if_nonfinite);
}

void clip_grad_value_(const Parameters& parameters, double clip_value) {
  detail::Gradients(parameters.shards).clamp(clip_value);
}

}  // namespace shardine
