#pragma once

#include <ATen/core/Tensor.h>

namespace shardine::detail {

class ParameterStorage;

/// How a front end presents one parameter to its users. This is all that the engine knows of it.
class Binding {
 public:
  Binding() = default;
  Binding(const Binding&) = delete;
  Binding& operator=(const Binding&) = delete;
  virtual ~Binding() = default;

  /// The leaf that users and optimizers have: the local shard, or a wrapper around it. It carries
  /// `requires_grad`, the reduced gradient, the user's hooks and the version counter.
  [[nodiscard]] virtual const at::Tensor& handle() const = 0;
  /// The local shard of the handle, or of a gradient of it.
  [[nodiscard]] virtual at::Tensor local_of(const at::Tensor& tensor) const = 0;
  /// A gradient for the handle that has this local tensor.
  [[nodiscard]] virtual at::Tensor gradient_on(const at::Tensor& local) const = 0;
  /// One for a shard on the host, as the storage makes it. New pages are slow
  /// there, so it may be the last one again. But nothing else may refer to that: users keep
  /// gradients across `zero_grad`.
  [[nodiscard]] virtual at::Tensor new_gradient(const ParameterStorage& storage) = 0;
  /// Frees what `new_gradient` keeps to use again.
  virtual void forget_last_gradient() = 0;

  /// The handle's `.grad` while this gradient of the unsharded parameter waits to be reduced.
  [[nodiscard]] virtual at::Tensor stand_in_for(const at::Tensor& unreduced) { return unreduced; }

  /// The module starts and stops computing with the unsharded parameter.
  virtual void show_unsharded() {}
  virtual void show_shard() {}
  /// Whether the unsharded parameter is idle: no running call has it, so a use must gather it.
  virtual void set_idle(bool /*is_idle*/) {}
  /// A pass is about to open. A shard that is derived from another tensor is brought up to date.
  virtual void update_shard() {}
  /// For a module that computes with something made from the unsharded parameter, such as a
  /// DTensor. The first is called after each acquisition, and may throw. The second follows the
  /// last release, and the third comes when no graph may read the values either.
  virtual void present() {}
  virtual void withdraw() noexcept {}
  virtual void release_values() noexcept {}
  /// Gradients may reach the unsharded parameter between these two.
  virtual void expect_gradients() {}
  virtual void expect_no_gradients() {}
};

}  // namespace shardine::detail
