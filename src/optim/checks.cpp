#include "optim/checks.h"

#include "base/text.h"
#include "compat/tensor.h"
#include "device/host_pool.h"
#include "device/memory.h"
#include "device/threads.h"
#include "optim/grid/executor.h"
#include "optim/state.h"
#include "optim/state_spec.h"

#include <shardine/error.h>

#include <ATen/MemoryOverlap.h>

#include <algorithm>

namespace shardine::detail {
namespace {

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

void check_state(const RuleRow& rule, const Plan& plan, const Entry& entry, const auto& refuse) {
  const at::Tensor& param = *entry.param;
  const auto check_shape = [&](const Borrowed& state) {
    if (state->defined() && state->sizes() != param.sizes()) {
      refuse("has shape ", param.sizes(), ", but its state has ", state->sizes(),
             ". Make a new optimizer after resizing a parameter.");
    }
  };
  if (needs_spec(rule, plan) || plan.state_dtype) {
    if (const std::string why = objection_to_parameter(rule, plan, param, entry.spec);
        !why.empty()) {
      refuse(why, ".");
    }
  }
  for (size_t i = 0; i < kMostState; ++i) {
    if (const StateSpec spec = rule.traits.is_matrix_rule
                                   ? StateSpec::of(rule, plan, i, param, entry.spec)
                                   : StateSpec();
        spec.form != StateSpec::Form::kFactor) {
      check_shape(entry.state[i]);
    } else if (entry.state[i]->defined() && entry.state[i]->sizes() != spec.factor_shape) {
      refuse("has factors of another shape. Make a new optimizer after resizing a parameter.");
    }
    if (entry.codes[i]->defined()) {
      check_shape(entry.codes[i]);
      const std::string why =
          objection_to_codes(rule, i, *entry.codes[i], *entry.scales[i], entry.spec);
      if (!why.empty()) {
        refuse(why, ".");
      }
    }
  }
  check_shape(entry.master);
}

void check_entry(const RuleRow& rule, const Plan& plan, const Entry& entry,
                 c10::function_ref<std::string()> name) {
  const at::Tensor& param = *entry.param;
  const at::Tensor& grad = *entry.grad;
  const auto refuse = [&](const auto&... why) {
    throw Error(error_text("optim", rule.traits.name, ": ", name(), " ", why...));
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
  check_state(rule, plan, entry, refuse);
  if (is_plain(param) && is_plain(grad) && !param.is_meta()) {
    // Throws for the weights of a sharded module.
    std::ignore = grad.const_data_ptr();
    std::ignore = param.const_data_ptr();
  }
}

/// Gives the executors a dense gradient that the kernels can read.
void normalize_gradient(const Plan& plan, Entry& entry) {
  const at::Tensor& grad = *entry.grad;
  const bool stays_sparse = grad.is_sparse() && grad.sparse_dim() > 0 && !plan.is_small() &&
                            plan.initial.sparse == Sparse::kTouchedRows;
  const at::ScalarType dtype = entry.param->scalar_type();
  // Parameters may have gradients of another dtype. The kernels read any that is as wide as they
  // compute.
  const auto is_double = [](at::ScalarType type) {
    return c10::toRealValueType(type) == at::kDouble;
  };
  const bool is_readable =
      is_optimizable(grad.scalar_type()) && is_double(grad.scalar_type()) == is_double(dtype);
  if (is_zero_tensor(grad)) {
    entry.grad = Borrowed::owned(entry.param->new_zeros(grad.sizes()));
  } else if ((grad.layout() != at::kStrided && !stays_sparse) || grad.is_conj() || grad.is_neg() ||
             !is_readable) {
    const at::Tensor dense = grad.to_dense().resolve_conj().resolve_neg();
    entry.grad = Borrowed::owned(is_readable ? at::Tensor(dense) : dense.to(dtype));
  }
  if (is_plain(*entry.grad) && has_grid_kernel(*entry.param) &&
      !have_same_layout(*entry.grad, *entry.param)) {
    entry.grad = Borrowed::owned(
        at::Tensor(new_like(*entry.param, entry.grad->scalar_type()).copy_(*entry.grad)));
  }
}

Checked accept(const RuleRow& rule, const Plan& plan, const Entry& entry, size_t index,
               FusedTable& fused) {
  const bool is_fused = !rule.traits.is_matrix_rule && is_fused_on_host(plan, entry);
  if (is_fused) {
    fused.fill(index, entry, plan.is_small());
  }
  return {.is_set = true,
          .is_fused = is_fused,
          .is_empty = entry.param->numel() == 0,
          .step = Counter(*entry.step),
          .scalars = {Counter(*entry.scalars[0]), Counter(*entry.scalars[1])}};
}

/// With many small tensors the checks take longer than the arithmetic. So all threads check the
/// entries that need nothing made or converted, and leave any other, or any fault, to `check_rest`.
void check_ordinary(const StepRequest& step, std::span<const Plan> plans,
                    std::span<Checked> checked, FusedTable& fused) {
  constexpr int64_t kElementsPerCheck = 512;  // that take as long
  const size_t threads = threads_for(std::ssize(checked) * kElementsPerCheck);
  run_on_threads(static_cast<int>(threads), [&](size_t thread) {
    for (size_t index = checked.size() * thread / threads;
         index < checked.size() * (thread + 1) / threads; ++index) {
      prefetch_ahead(step.entries, index);
      const Entry& entry = step.entries[index];
      const Plan& plan = plans[entry.group];
      if (entry.grad->defined() && has_kernel(*entry.param) && has_kernel(*entry.grad) &&
          entry.grad->dtype() == entry.param->dtype() &&
          is_state_complete(step.rule, plan, entry)) {
        try {
          check_entry(step.rule, plan, entry, [] { return std::string(); });
          checked[index] = accept(step.rule, plan, entry, index, fused);
        } catch (const std::exception&) {
          return;
        }
      }
    }
  });
}

/// New state is the entry's alone until the front end keeps it, so an error here changes nothing.
void check_rest(const StepRequest& step, std::span<const Plan> plans, std::span<Checked> checked,
                FusedTable& fused) {
  const LastingTensorScope lasting;  // a step in a backward makes state
  for (size_t index = 0; index < checked.size(); ++index) {
    if (Entry& entry = step.entries[index]; !checked[index].is_set && entry.grad->defined()) {
      const Plan& plan = plans[entry.group];
      check_entry(step.rule, plan, entry, [&] { return step.name_of(index); });
      const c10::AutoGradMode grad_mode(plan.differentiable);
      const bool has_new_state = complete_state(step.rule, plan, entry);
      normalize_gradient(plan, entry);
      checked[index] = accept(step.rule, plan, entry, index, fused);
      checked[index].has_new_state = has_new_state;
    }
  }
}

}  // namespace

void check_entries(const StepRequest& step, std::span<const Plan> plans,
                   std::vector<Checked>& checked, FusedTable& fused) {
  checked.assign(step.entries.size(), {});
  fused.reset(step.entries.size());
  check_ordinary(step, plans, checked, fused);
  check_rest(step, plans, checked, fused);
}

}  // namespace shardine::detail
