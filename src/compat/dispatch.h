#pragma once

// Ways around torch's dispatcher, and into it.

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <initializer_list>
#include <vector>

namespace c10 {
class OperatorHandle;
struct IValue;
}  // namespace c10

namespace shardine::detail {

/// While it lives, no Python dispatch mode and no torch.func transform sees this thread's work.
class WithoutModes {
  c10::impl::ExcludeDispatchKeyGuard guard_{
      c10::python_ks | c10::DispatchKeySet({c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                                            c10::DispatchKey::FuncTorchDynamicLayerBackMode})};
};

/// Shardine's own data on a tensor. `detach` and `data` pass it on, and a view's is on its base.
using Tag = c10::BackendMeta;

/// Does nothing if the tensor has a tag already, which may be one of its device's backend.
void add_tag(const at::Tensor& tensor, c10::intrusive_ptr<Tag> tag);

/// Null if it has none.
c10::intrusive_ptr<Tag> tag_of(const at::TensorBase& tensor);

using Interceptor = void (*)(const c10::OperatorHandle& operation, std::vector<c10::IValue>* stack);

/// Sends these ATen operations on tagged tensors and their views to `interceptor`, inside which
/// nothing is intercepted. Every other operation falls through at no cost. Call it only once.
void intercept_tagged(std::initializer_list<const char*> operations, Interceptor interceptor);

/// While it lives, ATen's random operations on this thread draw from `generator`, where they would
/// from the default one of its device.
class ThreadGenerator {
 public:
  explicit ThreadGenerator(at::Generator generator);
  ThreadGenerator(const ThreadGenerator&) = delete;
  ThreadGenerator& operator=(const ThreadGenerator&) = delete;
  ~ThreadGenerator();

  /// Call it before the first is made, while no other thread runs an operation.
  static void prepare();

 private:
  c10::impl::IncludeDispatchKeyGuard guard_;
  std::optional<at::Generator> outer_;
};

}  // namespace shardine::detail
