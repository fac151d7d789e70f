#include "optim/step.h"

#include "comm/text.h"
#include "device/memory.h"
#include "optim/aten/executor.h"
#include "optim/cpu/fused.h"
#include "optim/state.h"

#include <shardine/error.h>

#include <ATen/MemoryOverlap.h>
#include <ATen/core/List.h>
#include <ATen/ops/index.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>

namespace shardine::detail {
namespace {

using optim::rules::Progress;
using optim::rules::Sparse;

/// With many small tensors, most of a step is spent waiting for their descriptions, which the pass
/// over their values has pushed out of the cache. So they are asked for a few entries early.
void prefetch_ahead(std::span<const Entry> entries, size_t index) {
  const auto for_each_tensor = [&](size_t ahead, const auto& action) {
    if (index + ahead < entries.size()) {
      const Entry& entry = entries[index + ahead];
      for (const Borrowed* tensor : {&entry.param, &entry.grad, &entry.step}) {
        action((*tensor)->unsafeGetTensorImpl());
      }
      for (const Borrowed& tensor : entry.state) {
        action(tensor->unsafeGetTensorImpl());
      }
    }
  };
  for_each_tensor(4, [](const c10::TensorImpl* tensor) { prefetch_object(tensor); });
  for_each_tensor(2, [](const c10::TensorImpl* tensor) {
    prefetch_object(tensor->unsafe_storage().unsafeGetStorageImpl());
  });
}

void check_entry(const Step& step, const Plan& plan, size_t index) {
  const Entry& entry = step.entries[index];
  const at::Tensor& param = *entry.param;
  const at::Tensor& grad = *entry.grad;
  const auto refuse = [&](const auto&... why) {
    throw Error(error_text("optim", step.rule.traits.name, ": ", step.name_of(index), " ", why...));
  };
  if (param.layout() != at::kStrided || !is_optimizable(param.scalar_type()) || param.is_conj()) {
    refuse("is a ", param.is_conj() ? "conjugate " : "", param.layout(), " tensor of ",
           param.scalar_type(),
           ". Optimizers update plain dense tensors of fp32, fp64, bf16, fp16 or a complex dtype.");
  }
  if (grad.sizes() != param.sizes() || grad.device() != param.device() ||
      grad.is_complex() != param.is_complex()) {
    refuse("has shape ", param.sizes(), " on ", param.device(), ", but its gradient has ",
           grad.sizes(), " on ", grad.device(),
           ". Call zero_grad() after moving or resizing a parameter.");
  }
  if (grad.layout() != at::kStrided && plan.initial.sparse == Sparse::kRefused) {
    refuse(
        "has a sparse gradient, and this optimizer does not support sparse gradients with these "
        "options. ",
        "Use SGD, or Adagrad without weight_decay, or make the gradient dense.");
  }
  if (!param.is_non_overlapping_and_dense() &&
      at::has_internal_overlap(param) == at::MemOverlap::Yes) {
    refuse("has elements that share one memory location. Clone it before training.");
  }
  if (plan.differentiable && param.is_leaf() && param.requires_grad()) {
    refuse(
        "is a leaf that requires grad, which a differentiable step cannot change in place. Pass a "
        "clone of it.");
  }
  const auto check_shape = [&](const Borrowed& state) {
    if (state->defined() && state->sizes() != param.sizes()) {
      refuse("has shape ", param.sizes(), ", but its state has ", state->sizes(),
             ". Make a new optimizer after resizing a parameter.");
    }
  };
  std::ranges::for_each(entry.state, check_shape);
  check_shape(entry.master);
  if (has_kernel(param) && has_kernel(grad)) {
    // Throws for the weights of a sharded module.
    std::ignore = grad.const_data_ptr();
    std::ignore = param.const_data_ptr();
  }
}

double read_scalar(const at::Tensor& scalar) {
  const void* data = scalar.const_data_ptr();
  return scalar.scalar_type() == at::kFloat ? *static_cast<const float*>(data)
                                            : *static_cast<const double*>(data);
}

void write_scalar(const at::Tensor& scalar, double value) {
  if (scalar.scalar_type() == at::kFloat) {
    *static_cast<float*>(scalar.mutable_data_ptr()) = static_cast<float>(value);
  } else {
    *static_cast<double*>(scalar.mutable_data_ptr()) = value;
  }
}

/// Counts the step of an entry, and works out its coefficients unless `last` has the same.
class Preparer {
 public:
  explicit Preparer(const RuleRow& rule) : rule_(rule) {}

  const Update& advance(const Entry& entry, const Settings& settings, bool has_new_state) {
    Progress progress{.has_new_state = has_new_state};
    if (entry.step->defined()) {
      progress.step = read_scalar(*entry.step) + 1;
      write_scalar(*entry.step, progress.step);
    }
    for (size_t i = 0; i < kMostScalars && entry.scalars[i]->defined(); ++i) {
      progress.scalars[i] = read_scalar(*entry.scalars[i]);
    }
    if (last_.settings != &settings || last_.progress != progress) {
      last_.settings = &settings;
      last_.progress = progress;
      after_ = rule_.prepare(last_);
    }
    for (size_t i = 0; i < kMostScalars && entry.scalars[i]->defined(); ++i) {
      write_scalar(*entry.scalars[i], after_.scalars[i]);
    }
    last_.entry = &entry;
    return last_;
  }

 private:
  const RuleRow& rule_;
  Update last_;
  Progress after_;
};

/// Gives the executors a dense gradient that the kernels can read.
void normalize_gradient(const Plan& plan, Entry& entry) {
  const at::Tensor& grad = *entry.grad;
  const bool stays_sparse =
      grad.is_sparse() && grad.sparse_dim() > 0 && plan.initial.sparse == Sparse::kTouchedRows;
  const at::ScalarType dtype = entry.param->scalar_type();
  // Parameters may have gradients of another dtype. The kernels read any that is as wide as they
  // compute.
  const auto is_double = [](at::ScalarType type) {
    return c10::toRealValueType(type) == at::kDouble;
  };
  const bool is_readable =
      is_optimizable(grad.scalar_type()) && is_double(grad.scalar_type()) == is_double(dtype);
  if (grad._is_zerotensor()) {
    entry.grad = Borrowed::owned(entry.param->new_zeros(grad.sizes()));
  } else if ((grad.layout() != at::kStrided && !stays_sparse) || grad.is_conj() || grad.is_neg() ||
             !is_readable) {
    const at::Tensor dense = grad.to_dense().resolve_conj().resolve_neg();
    entry.grad = Borrowed::owned(is_readable ? at::Tensor(dense) : dense.to(dtype));
  }
}

void run_one(const RuleRow& rule, const Update& update, Implementation implementation) {
  if (implementation == Implementation::kFused) {
    FusedTable table;
    table.add(update);
    table.run(rule);
  } else {
    run_alone(rule, update);
  }
}

/// Gathers the elements that a sparse gradient touches, updates them, and puts them back.
void run_on_touched_rows(const RuleRow& rule, const Update& update, Implementation implementation) {
  const Entry& entry = *update.entry;
  const at::Tensor grad = entry.grad->coalesce();
  c10::List<std::optional<at::Tensor>> indices;
  for (const at::Tensor& index : grad.indices().unbind(0)) {
    indices.push_back(index);
  }
  Entry rows;
  rows.grad = Borrowed::owned(grad.values());
  const auto for_each_tensor = [&](const auto& action) {
    const auto if_defined = [&](const Borrowed& all, Borrowed& some) {
      if (all->defined()) {
        action(*all, some);
      }
    };
    if_defined(entry.param, rows.param);
    if_defined(entry.master, rows.master);
    for (size_t i = 0; i < kMostState; ++i) {
      if_defined(entry.state[i], rows.state[i]);
    }
  };
  for_each_tensor([&](const at::Tensor& all, Borrowed& some) {
    some = Borrowed::owned(at::index(all, indices));
  });
  Update on_rows = update;
  on_rows.entry = &rows;
  run_one(rule, on_rows, implementation);
  for_each_tensor([&](const at::Tensor& all, Borrowed& some) { all.index_put_(indices, *some); });
}

std::optional<double> norm_for_clipping(const Step& step, std::span<const Plan> plans) {
  if (std::ranges::none_of(plans,
                           [](const Plan& plan) { return plan.max_grad_norm.has_value(); })) {
    return std::nullopt;
  }
  const Gradients& gradients = step.gradients();
  const auto& known = step.unscaling.sum_of_squares;
  return gradients.rounded(std::sqrt(known ? *known : gradients.sum_of_squares()) *
                           step.unscaling.factor);
}

}  // namespace

Implementation implementation_for(const Plan& plan, const at::Tensor& param) {
  if (plan.differentiable || plan.foreach == false) {
    return Implementation::kLoop;
  }
  return plan.foreach == true || !has_kernel(param) ? Implementation::kForeach
                                                    : Implementation::kFused;
}

std::string_view name_of(Implementation implementation) {
  constexpr std::array kNames{"fused", "foreach", "loop"};
  return kNames.at(static_cast<size_t>(implementation));
}

std::optional<double> run_step(const Step& step) {
  const c10::NoGradGuard no_grad;
  std::vector<Plan> plans;
  plans.reserve(step.groups.size());
  for (const Settings& settings : step.groups) {
    plans.push_back(step.rule.plan(settings.values));
  }
  // The collective comes first, so that a rank that throws below leaves none waiting.
  const std::optional<double> norm = norm_for_clipping(step, plans);

  // The tables are kept between steps, so that a step allocates nothing.
  thread_local std::vector<std::pair<size_t, bool>> active;
  thread_local FusedTable fused;
  active.clear();
  fused.clear();
  // New state is the entry's alone until the front end keeps it, so an error here changes nothing.
  for (size_t index = 0; index < step.entries.size(); ++index) {
    prefetch_ahead(step.entries, index);
    if (Entry& entry = step.entries[index]; entry.grad->defined()) {
      const Plan& plan = plans[entry.group];
      check_entry(step, plan, index);
      const c10::AutoGradMode grad_mode(plan.differentiable);
      active.emplace_back(index, complete_state(step.rule, plan, entry));
      normalize_gradient(plan, entry);
    }
  }

  Preparer preparer(step.rule);
  std::vector<Update> batched;
  for (const auto& [index, has_new_state] : active) {
    prefetch_ahead(step.entries, index);
    const Entry* entry = &step.entries[index];
    const Plan& plan = plans[entry->group];
    Update update = preparer.advance(*entry, step.groups[entry->group], has_new_state);
    update.unscale = step.unscaling.factor;
    update.clip = (plan.maximize ? -1 : 1) *
                  (norm && plan.max_grad_norm ? clip_factor(*norm, *plan.max_grad_norm) : 1);
    const Implementation implementation = implementation_for(plan, *entry->param);
    if (entry->grad->is_sparse() || implementation == Implementation::kLoop) {
      const c10::AutoGradMode grad_mode(plan.differentiable);
      (entry->grad->is_sparse() ? run_on_touched_rows : run_one)(step.rule, update, implementation);
    } else if (implementation == Implementation::kFused && has_kernel(*entry->grad)) {
      fused.add(update);
    } else {
      batched.push_back(update);
    }
  }
  fused.run(step.rule);
  run_foreach(step.rule, batched);
  return norm;
}

}  // namespace shardine::detail
