#pragma once

#include <shardine/detail/task.h>
#include <shardine/error.h>

namespace shardine {

/// What `fit` throws, on all ranks, once it has saved a checkpoint on SIGTERM or Ctrl-C.
class Interrupted : public Error {
 public:
  using Error::Error;
};

/// `optimizer`, or `{first, second}`.
class Optimizers {
 public:
  template <std::derived_from<optim::Optimizer>... Each>
    requires(sizeof...(Each) > 0)
  Optimizers(Each&... each) : list_{&each...} {}  // NOLINT(*-explicit-constructor)

 private:
  template <typename>
  friend class Trainer;
  std::vector<optim::Optimizer*> list_;
};

/// The training loop. Every method is collective, and an error on one rank throws on all.
///
/// What it runs on a batch is one of these:
///
///   (const Tensor& output, const Tensor& target) -> Tensor or SummedLoss     a loss function
///   (const Batch& batch, Step& step) -> Tensor or SummedLoss                 a step
///   (const Batch& batch, Step& step) -> void                                 a manual step
///
/// Several optimizers take turns: each gets the step's loss for `step.turn()`, while the parameters
/// that only others have are frozen. With `one_backward` they share a turn. A manual step calls
/// `step.backward` and `step.step` itself.
///
/// A rank that has no samples at the end of an epoch runs a batch that counts for nothing. Each
/// method puts the model on its device, and leaves it, and the optimizers' state, on the host.
template <typename Module>
class Trainer {
 public:
  /// Shards the module, or what a builder makes, as `shard` does.
  template <typename Holder>
  Trainer(Holder module, const Group& world, TrainerOptions options = {})
      : options_(std::move(options)),
        model_(shard(std::move(module), world, detail::checked_options(options_, world))) {}

  [[nodiscard]] const Sharded<Module>& model() const { return model_; }
  [[nodiscard]] std::vector<Shard> parameters() const { return model_.parameters(); }

  /// For the fits from now on.
  void add_callback(std::shared_ptr<Callback> callback) {
    TrainerOptions changed = options_;
    changed.callbacks.push_back(std::move(callback));
    detail::checked_options(changed, model_.group());
    options_ = std::move(changed);
  }

  /// Trains from step 0, or from the folder's newest checkpoint. A loss that is not finite throws
  /// before it changes a weight or a checkpoint.
  template <typename Function, typename BatchType>
  Progress fit(const Optimizers& optimizers, Function function, const Loader<BatchType>& training) {
    return detail::fit_task(setting(), optimizers.list_, task(function, training), nullptr);
  }
  template <typename Function, typename BatchType>
  Progress fit(const Optimizers& optimizers, Function function, const Loader<BatchType>& training,
               const Loader<BatchType>& validation) {
    const detail::Task held_out = task(function, validation);
    return detail::fit_task(setting(), optimizers.list_, task(function, training), &held_out);
  }

  /// "val_loss" and what the step logs. Each sample counts once, whatever the loader's options.
  template <typename Function, typename BatchType>
  Metrics validate(Function function, const Loader<BatchType>& loader) {
    return detail::validate_task(setting(), task(function, loader));
  }

  /// On every rank's host, the rows that `function(batch)` gives, in the dataset's order.
  template <typename Function, typename BatchType>
  at::Tensor predict(Function function, const Loader<BatchType>& loader) {
    const auto step = [&](const BatchType& batch, Step&) -> at::Tensor { return function(batch); };
    return detail::predict_task(setting(), detail::task_of(loader, step));
  }
  /// The model's output.
  template <typename BatchType>
  at::Tensor predict(const Loader<BatchType>& loader) {
    return predict([&](const BatchType& batch) { return model_(batch.data); }, loader);
  }

 private:
  [[nodiscard]] detail::Setting setting() const { return {model_, model_.module(), options_}; }

  template <typename Function, typename BatchType>
  detail::Task task(Function& function, const Loader<BatchType>& loader) const {
    if constexpr (std::invocable<Function&, const BatchType&, Step&>) {
      return detail::task_of(loader, std::ref(function));
    } else {
      return detail::task_of(loader, [&](const BatchType& batch, Step&) {
        return function(model_(batch.data), batch.target);
      });
    }
  }

  TrainerOptions options_;
  Sharded<Module> model_;
};

template <typename Holder>
Trainer(Holder, const Group&, TrainerOptions = {}) -> Trainer<detail::Pointee<Holder>>;

}  // namespace shardine
