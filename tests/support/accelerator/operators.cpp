// Copies and views are the device's own. Every other operation runs on copies on the CPU.

#include "compat/accelerator.h"
#include "timeline.h"

#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

namespace simulated {
namespace {

/// While an operation runs, its copies are accesses by the device, and not traffic.
thread_local bool in_operation = false;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(at::IntArrayRef shape, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                 std::optional<bool> /*pin*/, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(shape, c10::GetAllocator(c10::kPrivateUse1), kKeys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> device, std::optional<bool> /*pin*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(shape, strides, c10::GetAllocator(c10::kPrivateUse1),
                                           kKeys, c10::dtype_or_default(dtype));
}

/// Queues an access to the tensor, and returns a CPU tensor in the same memory.
at::Tensor reach(const at::Tensor& tensor, bool is_write) {
  void* data = const_cast<void*>(tensor.const_data_ptr());  // NOLINT(*-const-cast)
  Timeline::get()->touch(
      data, at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize()),
      is_write);
  at::Tensor alias = at::from_blob(data, tensor.sizes(), tensor.strides(), tensor.scalar_type());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const auto timeline = Timeline::get();
  const c10::InferenceMode no_inference(false);
  const bool crosses = from.is_cpu() != to.is_cpu() && !in_operation;
  const at::Tensor& on_host = from.is_cpu() ? from : to;
  // Between two devices, the source's stream copies, and each waits for the other.
  const c10::DeviceGuard guard(to.is_cpu() ? from.device() : to.device());
  const int target_stream = Current::stream();
  const c10::DeviceGuard source_guard(from.is_cpu() ? to.device() : from.device());
  timeline->wait(Current::stream(), timeline->now(target_stream));
  const bool is_pinned = crosses && timeline->is_pinned(on_host.const_data_ptr());
  if (is_pinned) {
    timeline->open_pinned();
  }
  const at::Tensor source = reach(from, /*is_write=*/false);
  reach(to, /*is_write=*/true).copy_(source);
  timeline->wait(target_stream, timeline->now(Current::stream()));
  if (crosses) {
    const auto bytes = static_cast<int64_t>(on_host.nbytes());
    (from.is_cpu() ? timeline->counts.bytes_to_device : timeline->counts.bytes_to_host) += bytes;
    timeline->counts.bytes_on_default_stream += Current::is_default_stream() ? bytes : 0;
    if (!non_blocking || !is_pinned) {
      timeline->drain(Current::stream());
    }
    timeline->protect_pinned();
  }
  return to;
}

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  if (to.sizes() != from.sizes()) {
    to.resize_(from.sizes());
  }
  return from.numel() > 0 ? copy_from(from, to, /*non_blocking=*/false) : to;
}

/// The device of an operation's tensors, which must all be on one.
std::optional<at::Device> device_of(const c10::FunctionSchema& schema, torch::jit::Stack& stack) {
  std::optional<at::Device> device;
  const auto note = [&](const at::Tensor& tensor) {
    if (tensor.defined() && !(tensor.is_cpu() && tensor.dim() == 0)) {
      TORCH_CHECK(!tensor.is_cpu() && device.value_or(tensor.device()) == tensor.device(),
                  "Expected all tensors to be on the same device, in ", schema.name());
      device = tensor.device();
    }
  };
  for (const c10::IValue& argument : torch::jit::last(stack, schema.arguments().size())) {
    if (argument.isTensor()) {
      note(argument.toTensor());
    } else if (argument.isTensorList()) {
      std::ranges::for_each(argument.toTensorVector(), note);
    }
  }
  return device;
}

void run_on_cpu(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = operation.schema();
  const c10::OptionalDeviceGuard guard(device_of(schema, *stack));
  const bool was_in_operation = std::exchange(in_operation, true);
  const auto leave = c10::make_scope_exit([&] { in_operation = was_in_operation; });
  at::native::cpu_fallback(operation, stack, /*error_on_views=*/true);
  const auto is_number = [](const c10::Argument& result) {
    return result.type()->isSubtypeOf(*c10::NumberType::get()) ||
           result.type() == c10::BoolType::get();
  };
  if (std::ranges::any_of(schema.returns(), is_number) || schema.name() == "aten::nonzero") {
    Timeline::get()->drain(Current::stream());
  }
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {  // NOLINT
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("resize_",
               [](const at::Tensor& self, at::IntArrayRef shape,
                  std::optional<at::MemoryFormat> format) -> const at::Tensor& {
                 const c10::DeviceGuard guard(self.device());
                 return at::native::resize_(self, shape, format);
               });
  library.impl("record_stream", [](at::Tensor& self, c10::Stream stream) {
    shardine::detail::record_stream(self.storage().data_ptr(), stream);
  });
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  library.impl("_has_compatible_shallow_copy_type",
               [](const at::Tensor& self, const at::Tensor& from) {
                 return self.layout() == from.layout() && !self.is_meta() && !from.is_meta();
               });
  // These have a kernel for all devices, which would only call one that this device lacks.
  // The last two would make temporaries that CUDA's do not.
  for (const char* name : {"convolution", "convolution_backward", "native_layer_norm",
                           "_chunk_cat.out", "split_with_sizes_copy.out"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {       // NOLINT
  library.fallback(torch::CppFunction::makeFallthrough());  // it casts nothing
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {  // NOLINT
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

}  // namespace
}  // namespace simulated
