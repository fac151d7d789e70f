#pragma once

// A loader and a step function with their types erased, so that the Trainer's loop is no template.

#include <shardine/train/data.h>
#include <shardine/train/options.h>

#include <variant>

namespace shardine::detail {

/// Nothing, a mean or a sum.
using StepResult = std::variant<std::monostate, at::Tensor, SummedLoss>;
/// The step function, with its batch.
using BoundStep = std::function<StepResult(Step&)>;

struct AnyBatch {
  std::vector<at::Tensor*> tensors;  ///< `run` owns them
  BoundStep run;
};

struct Task {
  int64_t size;
  LoaderOptions options;
  bool is_manual;
  /// One of these two.
  std::function<AnyBatch(const std::vector<size_t>&)> load = {};
  std::optional<Stream<AnyBatch>> stream = {};
};

template <typename BatchType, typename Function>
Task task_of(const Loader<BatchType>& loader, const Function& function) {
  constexpr bool kIsManual =
      std::is_void_v<std::invoke_result_t<Function, const BatchType&, Step&>>;
  const auto bind = [function](BatchType made) {
    auto batch = std::make_shared<BatchType>(std::move(made));
    AnyBatch bound{{}, [batch, &function](Step& step) -> StepResult {
                     if constexpr (kIsManual) {
                       function(std::as_const(*batch), step);
                       return {};
                     } else {
                       return function(std::as_const(*batch), step);
                     }
                   }};
    find_tensors<false>(*batch, bound.tensors);
    return bound;
  };
  Task task{loader.size, loader.options, kIsManual};
  if (const auto& stream = loader.stream) {
    const auto next = [next = stream->next, bind] {
      std::optional<BatchType> batch = next();
      return batch ? std::optional(bind(std::move(*batch))) : std::nullopt;
    };
    task.stream = {stream->start, next, stream->state, stream->restore};
  } else {
    task.load = [&loader, bind](const std::vector<size_t>& indices) {
      return bind(loader.get_batch(indices));
    };
  }
  return task;
}

struct Setting {
  const ShardedModel& model;
  torch::nn::Module& module;
  const TrainerOptions& options;
};

/// Collective: throws on all ranks for a bad option on any.
const ShardOptions& checked_options(const TrainerOptions& options, const Group& world);

Progress fit_task(const Setting& setting, const std::vector<optim::Optimizer*>& optimizers,
                  const Task& training, const Task* validation);
Metrics validate_task(const Setting& setting, const Task& task);
at::Tensor predict_task(const Setting& setting, const Task& task);

}  // namespace shardine::detail
