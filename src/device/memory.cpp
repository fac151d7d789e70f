#include "device/memory.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/CachingDeviceAllocator.h>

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

at::Tensor host_bytes(size_t bytes) {
  const c10::InferenceMode no_inference(false);
  return at::detail::empty_cpu({static_cast<int64_t>(bytes)}, at::kByte);
}

at::Tensor new_bytes(size_t bytes, at::Device device) {
  if (device.is_cpu()) {
    return host_bytes(bytes);
  }
  const PlainTensorScope plain;
  return at::empty({static_cast<int64_t>(bytes)}, at::device(device).dtype(at::kByte));
}

at::Tensor elements_of(const at::Tensor& dense, at::ScalarType dtype) {
  const auto width = static_cast<int64_t>(c10::elementSize(dtype));
  return tensor_on(dense.storage(), {static_cast<int64_t>(dense.nbytes()) / width}, {1}, dtype,
                   dense.storage_offset() * dense.element_size() / width);
}

at::Tensor new_like(const at::Tensor& model, at::ScalarType dtype) {
  const bool is_pinned = model.is_cpu() &&
                         !model.key_set().has_any(c10::python_ks | c10::functorch_transforms_ks) &&
                         model.has_storage() && model.is_pinned();
  return at::empty_like(model, is_pinned ? at::dtype(dtype).pinned_memory(true) : at::dtype(dtype));
}

at::DataPtr pinned_memory(size_t bytes, at::Device device) {
  return at::globalContext().getPinnedMemoryAllocator(device.type())->allocate(bytes);
}

int64_t allocated_on(at::Device device) {
  auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()));
  constexpr auto kAllPools = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  return allocator != nullptr && allocator->initialized()
             ? allocator->getDeviceStats(device.index()).allocated_bytes[kAllPools].current
             : 0;
}

bool can_reuse_like(const at::Tensor& tensor, const at::Tensor& model) {
  return tensor.storage().use_count() == 1 && tensor.storage().resizable() &&
         !tensor.requires_grad() && tensor.dtype() == model.dtype() &&
         tensor.device() == model.device() && tensor.sizes() == model.sizes() &&
         tensor.strides() == model.strides();
}

void leave_meta_device(const at::Tensor& tensor, const at::Tensor& values) {
  // set_data refuses this pair of devices.
  tensor.unsafeGetTensorImpl()->shallow_copy_from(
      values.to(tensor.scalar_type()).getIntrusivePtr());
}

at::DataPtr borrowed_memory(void* data, std::shared_ptr<const void> owner, at::Device device) {
  using Owner = std::shared_ptr<const void>;
  const auto release = [](void* context) {
    const std::unique_ptr<Owner> gone(static_cast<Owner*>(context));
  };
  return {data, std::make_unique<Owner>(std::move(owner)).release(), release, device};
}

c10::Storage storage_on(at::DataPtr data, size_t bytes) {
  c10::Allocator* allocator = c10::GetAllocator(data.device().type());
  return {c10::Storage::use_byte_size_t(), bytes, std::move(data), allocator,
          /*resizable=*/false};
}

}  // namespace shardine::detail
