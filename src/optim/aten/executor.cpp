#include "optim/aten/executor.h"

#include "compat/foreach.h"
#include "optim/aten/codec.h"
#include "optim/aten/value.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/GradMode.h>

namespace shardine::detail {
namespace {

// Each operation makes a list of temporaries, so a batch is bounded.
constexpr int64_t kBatchElements = 1 << 25;

at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(tensor) : tensor;
}

/// In the type that the one-pass kernels compute in. A recorded step reads copies, since it then
/// overwrites what it read.
at::Tensor for_arithmetic(const at::Tensor& tensor) {
  const at::Tensor real = as_real(tensor.resolve_conj());
  return real.to(at::toOpMathType(real.scalar_type()), /*non_blocking=*/false,
                 /*copy=*/c10::GradMode::is_enabled());
}

at::Tensor weights_of(const Entry& entry) {
  const at::Tensor& param = *entry.param;
  if (!entry.master->defined()) {
    return for_arithmetic(param);
  }
  // Where a weight is no longer what its master rounds to, somebody else has written it.
  return entry.master->where(entry.master->to(param.scalar_type()).eq(param), param);
}

std::vector<Value> options_of(const Settings& settings) {
  std::vector<Value> options(settings.values.begin(), settings.values.end());
  for (size_t i = 0; i < settings.tensors.size(); ++i) {
    if (settings.tensors[i].defined()) {
      options[i] = Value(std::vector{settings.tensors[i].reshape({})});
    }
  }
  return options;
}

/// The progress before the step. A recorded step has one parameter, and its scalars may have a
/// graph.
optim::rules::ProgressOf<Value> progress_of(const Update& update) {
  optim::rules::ProgressOf<Value> progress{update.progress.step, {}, update.progress.has_new_state};
  for (size_t i = 0; i < kMostScalars; ++i) {
    const at::Tensor& scalar = *update.entry->scalars[i];
    progress.scalars[i] = update.progress.scalars[i];
    if (c10::GradMode::is_enabled() && scalar.defined() && scalar.requires_grad()) {
      // Its memory has the value after the step already, so it adds only its graph.
      progress.scalars[i] =
          progress.scalars[i] + Value(std::vector{scalar.sub(scalar.detach()).reshape({})});
    }
  }
  return progress;
}

/// For an update whose coding is on. It is alone in its batch.
void round_at_random(const Update& update, Value& param, optim::rules::State<Value>& state) {
  const Entry& entry = *update.entry;
  const auto round = [&](Value& value, size_t operand) {
    const at::Tensor& exact = value.tensors()[0];
    value =
        Value(std::vector{rounded_to_bfloat16(exact, noise_like(exact, update.coding, operand))});
  };
  if (update.coding.rounds_weights) {
    round(param, kMostState);
  }
  for (size_t i = 0; i < kMostState; ++i) {
    if (entry.codes[i]->defined()) {
      encode(state[i].tensors()[0], *entry.codes[i], *entry.scales[i],
             noise_like(*entry.param, update.coding, i));
    } else if (update.coding.rounds_state && entry.state[i]->defined()) {
      round(state[i], i);
    }
  }
}

void run_batch(const RuleRow& rule, std::span<const Update> batch) {
  const auto listed = [&](const auto& pick) {
    std::vector<at::Tensor> tensors;
    for (const Update& update : batch) {
      tensors.push_back(pick(*update.entry));
    }
    return tensors;
  };
  const auto write = [&](const auto& pick, const Value& value) {
    const std::vector<at::Tensor> targets =
        listed([&](const Entry& entry) { return as_real(pick(entry)); });
    if (targets.size() > 1) {
      foreach_copy_(targets, value.tensors());
    } else {
      targets[0].copy_(value.tensors()[0]);
    }
  };

  const Update& first = batch.front();
  Value param(listed(weights_of));
  Value grad(listed([](const Entry& entry) { return for_arithmetic(*entry.grad); }));
  for (const double factor : {first.unscale, first.clip}) {
    grad = factor == 1 ? grad : grad * factor;
  }
  if (first.clip_on_device != nullptr) {
    const at::Tensor& like = grad.tensors()[0];
    grad = Value(
        foreach_mul(grad.tensors(), first.clip_on_device->to(like.device(), like.scalar_type())));
  }
  optim::rules::State<Value> state;
  for (size_t i = 0; i < kMostState; ++i) {
    if (first.entry->state[i]->defined()) {
      state[i] = Value(listed([&](const Entry& entry) { return for_arithmetic(*entry.state[i]); }));
    } else if (first.entry->codes[i]->defined()) {
      state[i] = Value(std::vector{decoded(*first.entry->codes[i], *first.entry->scales[i])});
    }
  }
  optim::rules::ProgressOf<Value> progress = progress_of(first);
  if (rule.update_tensors(options_of(*first.settings), progress, param, grad, state)) {
    for (size_t i = 0; i < kMostScalars; ++i) {
      if (!progress.scalars[i].is_constant()) {
        first.entry->scalars[i]->copy_(progress.scalars[i].tensors()[0]);
      }
    }
  }
  if (first.coding.is_on) {
    round_at_random(first, param, state);
  }
  write([](const Entry& entry) { return *entry.param; }, param);
  if (first.entry->master->defined()) {
    write([](const Entry& entry) { return *entry.master; }, param);
  }
  for (size_t i = 0; i < kMostState; ++i) {
    if (first.entry->state[i]->defined()) {
      write([&](const Entry& entry) { return *entry.state[i]; }, state[i]);
    }
  }
}

bool can_join(const Update& first, const Update& next) {
  const at::Tensor& a = *first.entry->param;
  const at::Tensor& b = *next.entry->param;
  const auto is_alone = [](const Update& update) {
    const auto is_kept = [](const Borrowed& codes) { return codes->defined(); };
    return update.coding.is_on || std::ranges::any_of(update.entry->codes, is_kept);
  };
  return !is_alone(first) && !is_alone(next) && first.settings == next.settings &&
         first.progress == next.progress && a.device() == b.device() && a.dtype() == b.dtype();
}

}  // namespace

void run_foreach(const RuleRow& rule, std::span<const Update> updates) {
  while (!updates.empty()) {
    size_t count = 1;
    for (int64_t elements = updates[0].entry->param->numel();
         count < updates.size() && elements < kBatchElements &&
         can_join(updates[0], updates[count]);
         ++count) {
      elements += updates[count].entry->param->numel();
    }
    run_batch(rule, updates.first(count));
    updates = updates.subspan(count);
  }
}

void run_alone(const RuleRow& rule, const Update& update) { run_batch(rule, {&update, 1}); }

}  // namespace shardine::detail
