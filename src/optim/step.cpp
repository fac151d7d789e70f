#include "optim/step.h"

#include "compat/tensor.h"
#include "device/activity.h"
#include "device/memory.h"
#include "device/uploads.h"
#include "optim/aten/executor.h"
#include "optim/checks.h"
#include "optim/cpu/fused.h"
#include "optim/grid/executor.h"
#include "optim/matrix/drivers.h"
#include "optim/state_spec.h"

#include <ATen/core/List.h>
#include <ATen/ops/index.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>

namespace shardine::detail {
namespace {

using optim::rules::Progress;

/// Counts the step of an entry, and works out its coefficients unless the last had the same.
class Preparer {
 public:
  explicit Preparer(const RuleRow& rule) : rule_(rule) {}

  Update& advance(const Entry& entry, const Checked& checked, const Settings& settings) {
    const Progress progress{.step = checked.step.get() + 1,
                            .scalars = {checked.scalars[0].get(), checked.scalars[1].get()},
                            .has_new_state = checked.has_new_state};
    if (last_.settings != &settings || last_.progress != progress) {
      last_.settings = &settings;
      last_.progress = progress;
      after_ = rule_.prepare(last_);
    }
    checked.step.set(progress.step);
    for (size_t i = 0; i < kMostScalars; ++i) {
      checked.scalars[i].set(after_.scalars[i]);
    }
    last_.entry = &entry;
    return last_;
  }

 private:
  const RuleRow& rule_;
  Update last_;
  Progress after_;
};

void run_one(const RuleRow& rule, const Update& update, Implementation implementation) {
  if (implementation == Implementation::kFused && update.entry->param->is_cpu()) {
    FusedTable table;
    table.reset(1);
    table.fill(0, *update.entry, update.coding.is_on);
    table.set_update(0, update);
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

struct Batches {
  std::vector<Update> on_grid;
  std::vector<Update> foreach;
};

void run_or_batch(const RuleRow& rule, const Plan& plan, const Update& update, Batches& batches) {
  const Implementation implementation = implementation_for(plan, *update.entry->param);
  const c10::AutoGradMode grad_mode(plan.differentiable);
  if (update.entry->grad->is_sparse()) {
    run_on_touched_rows(rule, update, implementation);
  } else if (implementation == Implementation::kLoop) {
    run_alone(rule, update);
  } else if (implementation == Implementation::kFused && has_grid_kernel(*update.entry->grad)) {
    batches.on_grid.push_back(update);
  } else {
    batches.foreach.push_back(update);
  }
}

/// For the driver of a matrix rule, whose entries are of its own making.
void run_for_driver(const RuleRow& rule, const Plan& plan, Update update) {
  rule.prepare(update);
  if (update.entry->param->numel() == 0) {
    bump_version(*update.entry->param);
  } else if (is_fused_on_host(plan, *update.entry)) {
    run_one(rule, update, Implementation::kFused);
  } else {
    Batches batches;
    run_or_batch(rule, plan, update, batches);
    run_on_grid(rule, batches.on_grid);
    run_foreach(rule, batches.foreach);
  }
}

/// The factors that clip each group, where its parameters need them.
class Clipper {
 public:
  Clipper(const StepRequest& step, std::span<const Plan> plans) : plans_(plans) {
    if (std::ranges::none_of(plans,
                             [](const Plan& plan) { return plan.max_grad_norm.has_value(); })) {
      return;
    }
    const Gradients& gradients = step.gradients();
    const PlainTensorScope plain;
    const auto& known = step.unscaling.sum_of_squares;
    norm_ = gradients.rounded(
        (known ? at::scalar_tensor(*known, at::kDouble) : gradients.sum_of_squares())
            .sqrt()
            .mul(step.unscaling.factor));
    on_device_.resize(plans.size());
  }

  [[nodiscard]] const at::Tensor& norm() const { return norm_; }

  void set_factors(Update& update) {
    const Plan& plan = plans_[update.entry->group];
    update.clip = plan.maximize ? -1 : 1;
    update.clip_on_device = nullptr;
    if (!plan.max_grad_norm) {
      return;
    }
    if (norm_.is_cpu() || update.entry->param->is_cpu()) {
      on_host_ = on_host_ ? *on_host_ : norm_.item<double>();
      update.clip *= clip_factor(*on_host_, *plan.max_grad_norm);
      return;
    }
    at::Tensor& factor = on_device_[update.entry->group];
    if (!factor.defined()) {
      factor = clip_factor(norm_, *plan.max_grad_norm);
    }
    update.clip_on_device = &factor;
  }

 private:
  std::span<const Plan> plans_;
  at::Tensor norm_;
  std::optional<double> on_host_;
  std::vector<at::Tensor> on_device_;  ///< by group
};

}  // namespace

Implementation implementation_for(const Plan& plan, const at::Tensor& param) {
  // As in torch, since a subclass need not implement the operations on lists.
  if (plan.differentiable || !plan.foreach.value_or(!is_python_subclass(param))) {
    return Implementation::kLoop;
  }
  // An accelerator's kernel goes through memory, and random bits go by an element's index.
  const bool has_one_pass =
      has_kernel(param) || (has_grid_kernel(param) && (!plan.is_small() || param.is_contiguous()));
  return plan.foreach == true || !has_one_pass ? Implementation::kForeach : Implementation::kFused;
}

std::string_view name_of(Implementation implementation) {
  constexpr std::array kNames{"fused", "foreach", "loop"};
  return kNames.at(static_cast<size_t>(implementation));
}

at::Tensor run_step(const StepRequest& step) {
  const ActivityScope stepping(Activity::kStep, step.rule.traits.name);
  add_to(Count::kSteps);
  await_uploads();
  const c10::NoGradGuard no_grad;
  std::vector<Plan> plans;
  plans.reserve(step.groups.size());
  for (const Settings& settings : step.groups) {
    plans.push_back(step.rule.plan(settings.values));
  }
  // The collective comes first, so that a rank that throws below leaves none waiting.
  Clipper clipper(step, plans);

  // The tables are kept between steps, so that a step allocates nothing.
  thread_local std::vector<Checked> checked;
  thread_local FusedTable fused;
  check_entries(step, plans, checked, fused);
  std::vector<Update> of_matrices;
  if (step.rule.traits.is_matrix_rule) {
    agree_on_matrices(step.rule, step.entries);
  }

  // From here on, a step that fails cannot be repeated. See Note [Step counts].
  auto if_failed = c10::make_scope_exit([&] {
    std::ranges::for_each(step.entries, [](const Entry& entry) { bump_version(*entry.param); });
  });
  Preparer preparer(step.rule);
  Batches batches;
  const std::shared_ptr<bool>& is_unscaled = step.unscaling.is_done;
  const double unscale = is_unscaled && *is_unscaled ? 1 : step.unscaling.factor;
  bool is_all_fused = true;
  for (size_t index = 0; index < checked.size(); ++index) {
    checked[std::min(index + 8, checked.size() - 1)].step.prefetch();
    if (!checked[index].is_set) {
      continue;
    }
    const Entry& entry = step.entries[index];
    const Plan& plan = plans[entry.group];
    Update& update = preparer.advance(entry, checked[index], step.groups[entry.group]);
    update.unscale = unscale;
    is_all_fused = is_all_fused && checked[index].is_fused;
    clipper.set_factors(update);
    update.coding =
        plan.is_small() ? coding_of(plan, entry, update.progress.step) : codec::Coding();
    if (step.rule.traits.is_matrix_rule) {
      of_matrices.push_back(update);
    } else if (!checked[index].is_fused) {
      run_or_batch(step.rule, plan, update, batches);
    } else if (checked[index].is_empty) {
      bump_version(*entry.param);  // an empty shard goes stale with the others
    } else {
      fused.set_update(index, update);
    }
  }
  if (is_unscaled && unscale != 1 && is_all_fused) {
    *is_unscaled = fused.store_unscaled();
  }
  fused.run(step.rule);
  run_on_grid(step.rule, batches.on_grid);
  run_foreach(step.rule, batches.foreach);
  step_matrices(step.rule, of_matrices, [&](const Update& update) {
    run_for_driver(step.rule, plans[update.entry->group], update);
  });
  if_failed.release();
  return clipper.norm();
}

}  // namespace shardine::detail
