#pragma once

#include "engine/parameter/binding.h"

#include <string>

namespace shardine::detail {

/// A parameter of a C++ module. Layers keep handles to their weights, so the module always has the
/// unsharded parameter, and the user gets the shard as a tensor of its own.
///
/// An optimizer or a clip that was given the module's parameters would find no gradients and
/// quietly do nothing. So between backwards the unsharded parameter has a gradient that throws when
/// it is read.
class TensorBinding final : public Binding {
 public:
  TensorBinding(std::string name, at::Tensor shard, at::Tensor unsharded)
      : name_(std::move(name)), shard_(std::move(shard)), unsharded_(std::move(unsharded)) {}

  [[nodiscard]] const at::Tensor& handle() const override { return shard_; }
  [[nodiscard]] at::Tensor local_of(const at::Tensor& tensor) const override { return tensor; }
  [[nodiscard]] at::Tensor gradient_on(const at::Tensor& local) const override { return local; }
  [[nodiscard]] at::Tensor new_gradient(const ParameterStorage& storage) override;
  [[nodiscard]] at::Tensor stand_in_for(const at::Tensor& unreduced) override;
  void forget_last_gradient() override { last_gradient_.reset(); }
  void expect_gradients() override;
  void expect_no_gradients() override;

 private:
  std::string name_;
  at::Tensor shard_;
  at::Tensor unsharded_;
  at::Tensor last_gradient_;
  at::Tensor trap_;
  bool is_trap_set_ = false;
};

}  // namespace shardine::detail
