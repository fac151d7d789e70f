#pragma once

#include "base/range.h"
#include "compat/dispatch.h"
#include "compat/tensor.h"

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <cstddef>
#include <memory>

namespace shardine::detail {

/// Makes Shardine's own tensor work invisible to the modes that the program is in: no graph, no
/// inference tensors, no Python dispatch mode, no torch.func transform.
struct PlainTensorScope {
  c10::InferenceMode no_inference{false};
  c10::NoGradGuard no_grad;
  WithoutModes no_modes;
};

/// Asks for the cache lines of an object. It may be null.
template <typename T>
void prefetch_object(const T* object) {
  for (size_t offset = 0; object != nullptr && offset < sizeof(T); offset += 64) {
    __builtin_prefetch(reinterpret_cast<const char*>(object) + offset);
  }
}

/// `bytes` of uninitialized host memory.
at::Tensor host_bytes(size_t bytes);

/// The same on any device. On an accelerator it belongs to the current stream.
at::Tensor new_bytes(size_t bytes, at::Device device);

/// Likewise, as elements of a dtype.
at::Tensor new_flat(int64_t numel, at::ScalarType dtype, at::Device device);

/// The memory of a dense tensor, as a 1-D tensor of that dtype that keeps it alive.
at::Tensor elements_of(const at::Tensor& dense, at::ScalarType dtype);
inline at::Tensor bytes_of(const at::Tensor& dense) { return elements_of(dense, at::kByte); }

/// Some of a 1-D tensor.
at::Tensor part_of(const at::Tensor& flat, Range range);

/// One of so many equal parts of a 1-D tensor.
inline at::Tensor row_of(const at::Tensor& flat, int index, int rows) {
  const int64_t each = flat.numel() / rows;
  return part_of(flat, {.begin = index * each, .size = each});
}

/// An uninitialized tensor with the layout and device of `model`, and pinned if that is.
at::Tensor new_like(const at::Tensor& model, at::ScalarType dtype);

/// A tensor with the layout of `model` and no memory. Reading it throws `text`.
at::Tensor locked_like(const at::Tensor& model, const std::string& text);

/// Host memory that `device` can copy from and to without the host's help.
at::DataPtr pinned_memory(size_t bytes, at::Device device);

/// The bytes of the tensors on an accelerator, if its allocator counts them; else 0.
int64_t allocated_on(at::Device device);

/// Gives back to the driver what the allocator of that type of device keeps of freed tensors.
void empty_cache_of(c10::DeviceType type);

/// Whether no other tensor sees this one's memory, so that it can be used again.
bool owns_memory_alone(const at::Tensor& tensor);

/// A pointer into memory that `owner` keeps alive.
at::DataPtr borrowed_memory(void* data, std::shared_ptr<const void> owner,
                            at::Device device = at::kCPU);

/// A storage of just these bytes, so that saving or copying it takes no neighbours along.
c10::Storage storage_on(at::DataPtr data, size_t bytes);

}  // namespace shardine::detail
