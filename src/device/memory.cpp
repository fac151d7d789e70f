#include "device/memory.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/alignment.h>
#include "compat/storage.h"

#include <utility>

namespace shardine::detail {
namespace {

constexpr size_t kLargeBytes = 256 << 10;

/// torch allocates by `posix_memalign`, which in glibc looks for a free block that is larger than
/// the request. So it passes over the bucket that was just freed, and the heap grows.
at::Tensor reusable_bytes(size_t bytes) {
  size_t room = bytes + (4 * c10::gAlignment);  // enough for a gradient of this size to follow
  void* block = ::operator new(room);
  void* data = block;
  std::align(c10::gAlignment, bytes, data, room);
  at::DataPtr memory(data, block, [](void* each) { ::operator delete(each); }, at::kCPU);
  return tensor_on(storage_on(std::move(memory), bytes), {static_cast<int64_t>(bytes)}, {1},
                   at::kByte);
}

}  // namespace

at::Tensor host_bytes(size_t bytes) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator(),
                       /*resizable=*/true);
  return tensor_on(std::move(storage), {static_cast<int64_t>(bytes)}, {1}, at::kByte);
}

at::Tensor new_bytes(size_t bytes, at::Device device) {
  if (device.is_cpu()) {
    return host_bytes(bytes);
  }
  const PlainTensorScope plain;
  return at::empty({static_cast<int64_t>(bytes)}, at::device(device).dtype(at::kByte));
}

at::Tensor new_flat(int64_t numel, at::ScalarType dtype, at::Device device) {
  const size_t bytes = numel * c10::elementSize(dtype);
  return elements_of(
      device.is_cpu() && bytes >= kLargeBytes ? reusable_bytes(bytes) : new_bytes(bytes, device),
      dtype);
}

at::Tensor elements_of(const at::Tensor& dense, at::ScalarType dtype) {
  const auto width = static_cast<int64_t>(c10::elementSize(dtype));
  return tensor_on(dense.storage(), {static_cast<int64_t>(dense.nbytes()) / width}, {1}, dtype,
                   dense.storage_offset() * dense.element_size() / width);
}

at::Tensor part_of(const at::Tensor& flat, Range range) {
  return tensor_on(flat.storage(), {range.size}, {1}, flat.scalar_type(),
                   flat.storage_offset() + range.begin);
}

at::Tensor new_like(const at::Tensor& model, at::ScalarType dtype) {
  if (is_python_subclass(model)) {  // torch's optimizers call this one, so subclasses have it
    return at::zeros_like(model, at::dtype(dtype));
  }
  const bool is_pinned =
      model.is_cpu() && !is_wrapper(model) && model.has_storage() && model.is_pinned();
  return at::empty_like(model, is_pinned ? at::dtype(dtype).pinned_memory(true) : at::dtype(dtype));
}

at::Tensor locked_like(const at::Tensor& model, const std::string& text) {
  const c10::Storage storage = storage_on(at::DataPtr(nullptr, model.device()), model.nbytes());
  lock_storage(storage, text);
  return tensor_on(storage, model.sizes(), model.strides(), model.scalar_type());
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

void empty_cache_of(c10::DeviceType type) {
  if (auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(type))) {
    allocator->emptyCache();
  }
}

bool owns_memory_alone(const at::Tensor& tensor) {
  return tensor.storage().use_count() == 1 && tensor.storage().resizable() &&
         !tensor.requires_grad();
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
