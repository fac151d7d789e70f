#include "compat/tensor.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/InferenceMode.h>

#include <utility>

namespace shardine::detail {

at::Tensor tensor_on(c10::Storage storage, at::IntArrayRef shape, at::IntArrayRef strides,
                     at::ScalarType dtype, int64_t offset) {
  const c10::InferenceMode no_inference(false);
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, at::kStrided, storage.device()));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                               c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides, offset);
  return tensor;
}

void leave_meta_device(const at::Tensor& tensor, const at::Tensor& values) {
  // set_data refuses this pair of devices.
  tensor.unsafeGetTensorImpl()->shallow_copy_from(
      values.to(tensor.scalar_type()).getIntrusivePtr());
}

void enter_meta_device(const at::Tensor& tensor) {
  leave_meta_device(tensor, at::empty_strided(tensor.sizes(), tensor.strides(),
                                              tensor.options().device(at::kMeta)));
}

}  // namespace shardine::detail
