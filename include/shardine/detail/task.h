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
/// Is shown the tensors of a batch, before they are moved to the device.
using OnBatch = std::function<void(const std::vector<at::Tensor*>&)>;

struct Task {
  int64_t size;
  LoaderOptions options;
  bool is_manual;
  std::function<BoundStep(const std::vector<size_t>&, at::Device, const OnBatch&)> load;
};

template <typename BatchType, typename Function>
Task task_of(const Loader<BatchType>& loader, const Function& function) {
  constexpr bool kIsManual =
      std::is_void_v<std::invoke_result_t<Function, const BatchType&, Step&>>;
  return {loader.size, loader.options, kIsManual,
          [&loader, function](const std::vector<size_t>& indices, at::Device device,
                              const OnBatch& on_batch) -> BoundStep {
            auto batch = std::make_shared<BatchType>(loader.get_batch(indices));
            std::vector<at::Tensor*> tensors;
            find_tensors<false>(*batch, tensors);
            if (on_batch) {
              on_batch(tensors);
            }
            for (at::Tensor* tensor : tensors) {
              *tensor = tensor->to(device, tensor->scalar_type());
            }
            return [batch, &function](Step& step) -> StepResult {
              if constexpr (kIsManual) {
                function(std::as_const(*batch), step);
                return {};
              } else {
                return function(std::as_const(*batch), step);
              }
            };
          }};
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
