#include "device/memory.h"

#include <ATen/EmptyTensor.h>

#include <utility>

namespace shardine::detail {

at::Tensor tensor_on(c10::Storage storage, at::IntArrayRef shape, at::IntArrayRef strides,
                     at::ScalarType dtype, int64_t offset) {
  const c10::InferenceMode no_inference(false);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides, offset);
  return tensor;
}

at::Tensor host_bytes(size_t bytes) {
  const c10::InferenceMode no_inference(false);
  return at::detail::empty_cpu({static_cast<int64_t>(bytes)}, at::kByte);
}

at::Tensor bytes_of(const at::Tensor& dense) {
  return tensor_on(dense.storage(), {static_cast<int64_t>(dense.nbytes())}, {1}, at::kByte,
                   dense.storage_offset() * dense.element_size());
}

bool can_reuse_like(const at::Tensor& tensor, const at::Tensor& model) {
  return tensor.storage().use_count() == 1 && tensor.storage().resizable() &&
         !tensor.requires_grad() && tensor.dtype() == model.dtype() &&
         tensor.device() == model.device() && tensor.sizes() == model.sizes() &&
         tensor.strides() == model.strides();
}

at::DataPtr borrowed_memory(void* data, std::shared_ptr<const void> owner) {
  using Owner = std::shared_ptr<const void>;
  const auto release = [](void* context) {
    const std::unique_ptr<Owner> gone(static_cast<Owner*>(context));
  };
  return {data, std::make_unique<Owner>(std::move(owner)).release(), release, at::kCPU};
}

c10::Storage storage_on(at::DataPtr data, size_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes, std::move(data), c10::GetAllocator(at::kCPU),
          /*resizable=*/false};
}

}  // namespace shardine::detail
