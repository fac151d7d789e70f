#pragma once

#include <shardine/detail/call.h>
#include <shardine/group.h>
#include <shardine/policies.h>
#include <shardine/shard.h>
#include <shardine/unit.h>

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace torch::jit {
struct Module;
}  // namespace torch::jit

namespace shardine {

namespace detail {
class EarlyShards;
struct StateAccess;

/// Collective: runs a builder, and shards each unit as it is made.
std::shared_ptr<EarlyShards> build_in_shards(const Group& group, const ShardOptions& options,
                                             c10::function_ref<void()> build);
}  // namespace detail

/// What a sharded model offers, whatever its module's type. Copies share the model.
class ShardedModel {
 public:
  /// This rank's shards, in the module's order. A tied parameter appears once.
  [[nodiscard]] std::vector<Shard> parameters() const;
  [[nodiscard]] std::vector<std::pair<std::string, Shard>> named_parameters() const;
  /// The shards under each of their names, and this rank's buffers. They are not copies.
  [[nodiscard]] std::vector<std::pair<std::string, Shard>> state_dict() const;
  /// Collective: on rank 0, copies on the CPU of the unsharded parameters and of its buffers. The
  /// other ranks get none.
  [[nodiscard]] std::vector<std::pair<std::string, at::Tensor>> full_state_dict() const;
  /// Collective: the same on every rank, one at a time, on the device of its shard.
  void full_tensors(const std::function<void(const std::string&, const at::Tensor&)>& visit) const;
  [[nodiscard]] const Group& group() const;
  /// A table of the units, and of what each rank holds.
  [[nodiscard]] std::string describe() const;

  /// While this is off, backward adds to unsharded gradients on each rank and reduces nothing. The
  /// next backward with it on reduces the sum, and `zero_grad` discards it. Accumulation needs no
  /// call of this, and under `kZero2` it has no effect.
  void set_requires_gradient_sync(bool on) const;

  /// Collective: makes the module's own weights readable, until `reshard`, a backward or a forward
  /// with gradients. Meanwhile a forward without gradients is local: any rank may run it alone.
  /// Values written to them, as by `torch::load`, are kept if all ranks write the same.
  void unshard() const;
  void reshard() const;

  /// Casts the floating-point shards and buffers.
  void to(at::ScalarType dtype) const;
  /// Moves the shards, their gradients and the buffers, and the model computes there from now on.
  /// An offloaded model stays where it is, and only frees what it holds on its device.
  void to(at::Device device) const;

 protected:
  ShardedModel(torch::nn::Module& module, const Group& group, const ShardOptions& options,
               detail::EarlyShards* built);
  ShardedModel(torch::jit::Module& module, const Group& group, const ShardOptions& options,
               detail::EarlyShards* built);
  void initialize_each(torch::nn::Module& module,
                       const std::function<void(torch::nn::Module&)>& function) const;
  [[nodiscard]] const std::shared_ptr<detail::Unit>& root() const;

 private:
  friend struct detail::StateAccess;
  struct State;
  std::shared_ptr<State> state_;
};

template <typename Module>
class Sharded;

/// Collective: shards a module, in place, across `group`. It may be a module holder, a `shared_ptr`
/// or a TorchScript module. All ranks start from rank 0's weights and buffers. Those on the meta
/// device get memory, and a forward throws until they have been loaded or initialized.
///
/// Submodules that `unit` wrapped are units, and the root takes the other parameters. If any
/// rank passes a bad option, or ranks pass different ones, all throw and nothing has changed.
///
/// In the place of the module it takes a builder, such as `[] { return Net(); }`. Each unit is then
/// sharded as it is made, so a rank never holds more than its shards, the root's own weights and
/// one unit. The builder cannot use a unit's weights after `unit`; see `initialize`. A forward
/// throws for a weight that it has left `empty()`.
template <typename Module>
[[nodiscard]] Sharded<detail::Pointee<Module>> shard(Module module, const Group& group,
                                                     const ShardOptions& options = {});

/// A sharded module. Call it as a function; every rank must make the same calls.
template <typename Module>
class Sharded : public ShardedModel {
 public:
  /// The module's forward.
  template <typename... Arguments>
  auto operator()(Arguments&&... arguments) const {
    return detail::call_unit(
        root(),
        [&](auto&&... cast) { return module_->forward(std::forward<decltype(cast)>(cast)...); },
        std::forward<Arguments>(arguments)...);
  }

  /// For a forward that takes a list of tensors: `model({tokens, mask})`.
  template <std::same_as<at::Tensor> Tensor>
  auto operator()(std::initializer_list<Tensor> inputs) const {
    return (*this)(std::vector(inputs));
  }

  /// Collective: does what `module.apply(function)` does to the unsharded model, one unit at a time
  /// and without gradients. The function may write the weights of the module that it gets, except
  /// those in units below that. All ranks take rank 0's values.
  void initialize(const std::function<void(torch::nn::Module&)>& function) const {
    initialize_each(*module_, function);
  }

  /// Runs `method(module)` as a forward, for code that reads weights outside `forward`.
  template <typename Method>
  auto call(const Method& method) const {
    return detail::call_unit(root(), [&] { return method(*module_); });
  }

  /// The module, for `train`, `eval` and its other members. Outside a forward or `unshard`, reading
  /// its weights or their gradients throws: optimize `parameters()`, not the module's.
  [[nodiscard]] Module& module() const { return *module_; }

 private:
  template <typename Holder>
  friend Sharded<detail::Pointee<Holder>> shard(Holder module, const Group& group,
                                                const ShardOptions& options);

  Sharded(std::shared_ptr<Module> module, const Group& group, const ShardOptions& options,
          detail::EarlyShards* built = nullptr)
      : ShardedModel(*module, group, options, built), module_(std::move(module)) {}

  std::shared_ptr<Module> module_;
};

template <typename Module>
Sharded<detail::Pointee<Module>> shard(Module module, const Group& group,
                                       const ShardOptions& options) {
  if constexpr (detail::IsBuilder<Module>) {
    std::shared_ptr<detail::Pointee<Module>> made;
    const auto built =
        detail::build_in_shards(group, options, [&] { made = detail::pointer_to(module()); });
    return {std::move(made), group, options, built.get()};
  } else {
    return {detail::pointer_to(std::move(module)), group, options};
  }
}

}  // namespace shardine
