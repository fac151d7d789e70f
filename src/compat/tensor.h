#pragma once

// A tensor's version counter, its kind, and ways to make or change one below the dispatcher.

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace shardine::detail {

/// Each write in place increases it. An inference tensor has no counter, and gives 0.
inline int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

/// A copy of it goes on counting the tensor's writes, and does not keep its memory alive.
inline const c10::VariableVersion& version_counter_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->version_counter();
}

/// Notes a write that bypassed the dispatcher, so that graphs which saved the tensor become stale.
inline void bump_version(const at::Tensor& tensor) {
  if (!tensor.is_inference()) {
    tensor.unsafeGetTensorImpl()->bump_version();
  }
}

/// From now on `tensor` uses the counter of `with`, unless either is an inference tensor.
inline void share_version_counter(const at::Tensor& tensor, const at::Tensor& with) {
  if (!tensor.is_inference() && !with.is_inference()) {
    tensor.unsafeGetTensorImpl()->set_version_counter(version_counter_of(with));
  }
}

/// Whether it is of a Python subclass with `__torch_dispatch__`, such as DTensor.
inline bool is_python_subclass(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python);
}

/// Autograd can give zeros as a tensor that has no memory, and cannot be written.
inline bool is_zero_tensor(const at::Tensor& tensor) { return tensor._is_zerotensor(); }

/// Whether it has no memory of its own: it is one of the two above, or a wrapper of torch.func.
inline bool is_wrapper(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers =
      c10::python_ks | c10::functorch_transforms_ks |
      c10::DispatchKeySet({c10::DispatchKey::ZeroTensor, c10::DispatchKey::Functionalize});
  return tensor.key_set().has_any(kWrappers);
}

/// The tensor that this is a view of, or else this one itself.
inline const at::TensorBase& base_of(const at::Tensor& tensor) {
  return tensor.is_view() ? tensor._base() : tensor;
}

/// A tensor on `storage`, made without reading it. It is never an inference tensor.
at::Tensor tensor_on(c10::Storage storage, at::IntArrayRef shape, at::IntArrayRef strides,
                     at::ScalarType dtype, int64_t offset = 0);

/// Gives a tensor on the meta device these values, cast to its dtype, as the same object.
void leave_meta_device(const at::Tensor& tensor, const at::Tensor& values);
/// The reverse.
void enter_meta_device(const at::Tensor& tensor);

}  // namespace shardine::detail
