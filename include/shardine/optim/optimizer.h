#pragma once

#include <shardine/detail/options.h>
#include <shardine/optim/rules.h>
#include <shardine/shard.h>

#include <ATen/core/Tensor.h>

#include <deque>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardine {

class GradScaler;

namespace detail {
class Gradients;
class Stepper;
struct StateAccess;
struct Unscaling;
}  // namespace detail

/// What optimizers and clipping take: a sharded model's `parameters()`, or plain tensors.
struct Parameters {
  // NOLINTBEGIN(*-explicit-constructor)
  Parameters(std::vector<Shard> list) : shards(std::move(list)) {}
  Parameters(const std::vector<at::Tensor>& list) : shards(list.begin(), list.end()) {}
  Parameters(std::initializer_list<Shard> list) : shards(list) {}
  // NOLINTEND(*-explicit-constructor)

  std::vector<Shard> shards;
};

namespace optim {

/// An optimizer's options and this rank's state, under the names that `torch.optim` uses.
struct StateDict {
  struct ParamGroup {
    /// How many parameters it has.
    size_t size = 0;
    /// A tuple has a number for each member, a flag is 0 or 1, and an absent value is NaN.
    std::map<std::string, std::vector<double>> options;
  };

  std::vector<ParamGroup> param_groups;
  /// For each parameter, in the order of the groups. Empty until it has had a gradient.
  std::vector<std::map<std::string, at::Tensor>> state;
};

/// What all optimizers have in common. The step is one pass over memory.
class Optimizer {
 public:
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  virtual ~Optimizer();

  /// Updates every parameter that has a gradient, and leaves the gradients as they are. With
  /// `max_grad_norm` on shards it is collective. If it refuses its inputs, nothing has changed;
  /// after any other error, load a checkpoint. With
  /// `step_in_backward`, which a group must have when it is added, this only closes the step.
  void step();
  /// Calls `closure`, with gradients enabled, before the step, and returns its loss.
  at::Tensor step(const std::function<at::Tensor()>& closure);
  /// Drops the gradients.
  void zero_grad();

  /// That of its rule, such as "AdamW".
  [[nodiscard]] std::string_view name() const;
  /// "fused", "foreach" or "loop": the slowest path that any parameter takes.
  [[nodiscard]] std::string_view implementation() const;
  /// The norm of all gradients before clipping, if the latest step clipped. Unlike the step, this
  /// waits for an accelerator.
  [[nodiscard]] std::optional<double> grad_norm() const;

  [[nodiscard]] size_t param_group_count() const;
  [[nodiscard]] std::vector<Shard> parameters() const;
  [[nodiscard]] virtual double lr(size_t group) const = 0;
  virtual void set_lr(size_t group, double lr) = 0;

  /// The tensors are the optimizer's own, not copies.
  [[nodiscard]] StateDict state_dict() const;
  /// Copies the state to where each parameter is. If it does not fit, throws and changes nothing.
  /// `foreach`, `differentiable` and `state_dtype` stay as they are, and Shardine's other options,
  /// such as clipping and master weights, stay on.
  void load_state_dict(const StateDict& dict);
  /// Frees device memory, for teardown. The next step brings the state back.
  void move_state_to_host();

 protected:
  Optimizer(Optimizer&& other) noexcept;
  Optimizer& operator=(Optimizer&& other) noexcept;

 private:
  template <template <typename> typename>
  friend class OptimizerOf;
  friend class shardine::GradScaler;
  friend class detail::Stepper;
  friend struct detail::StateAccess;

  explicit Optimizer(std::string_view rule);
  void add_parameters(const Parameters& parameters, std::span<const double> options);
  [[nodiscard]] virtual std::vector<double> flat_options(size_t group) const = 0;
  virtual void set_flat_options(size_t group, std::span<const double> values) = 0;
  [[nodiscard]] StateDict present_state() const;
  /// Checks the state, and returns the change, which cannot fail.
  std::function<void()> prepare_load(const StateDict& dict, bool keeps_tensors);
  void step(const detail::Unscaling& unscaling);
  /// Steps some parameters, by their positions.
  void step_some(size_t first, size_t count, const detail::Unscaling& unscaling);
  void step_in_backward(size_t position);
  [[nodiscard]] bool steps_in_backward() const;
  /// A factor on the gradients that the next backward steps with.
  void scale_next_backward(double factor);
  void skip_step();
  const detail::Gradients& gradients();

  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// The optimizer of one rule of the table in `rules.h`, which gives it its name: `SGD`, `AdamW` and
/// so on. Its options and equations are in `shardine/optim/rules/`.
template <template <typename> typename Rule>
class OptimizerOf : public Optimizer {
 public:
  using Options = typename Rule<double>::Options;

  /// Throws `std::invalid_argument` for a bad hyperparameter, or if there are no parameters.
  explicit OptimizerOf(const Parameters& parameters, const Options& options = {})
      : Optimizer(Rule<double>::kTraits.name) {
    add_param_group(parameters, options);
  }

  void add_param_group(const Parameters& parameters, const Options& options) {
    add_parameters(parameters, detail::flatten_options(options));
    groups_.push_back(options);
  }

  /// Changes take effect in the next step.
  [[nodiscard]] Options& options(size_t group = 0) { return groups_.at(group); }
  [[nodiscard]] double lr(size_t group) const override { return groups_.at(group).lr; }
  void set_lr(size_t group, double lr) override { groups_.at(group).lr = lr; }

 private:
  [[nodiscard]] std::vector<double> flat_options(size_t group) const override {
    return detail::flatten_options(groups_.at(group));
  }
  void set_flat_options(size_t group, std::span<const double> values) override {
    groups_.at(group) = detail::unflatten_options<Options>(values);
  }

  std::deque<Options> groups_;
};

#define SHARDINE_OPTIMIZER(Name) \
  using Name = OptimizerOf<rules::Name>;  // NOLINT(*-macro-parentheses)
SHARDINE_RULES(SHARDINE_OPTIMIZER)
#undef SHARDINE_OPTIMIZER

}  // namespace optim
}  // namespace shardine
