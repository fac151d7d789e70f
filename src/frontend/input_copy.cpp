#include "frontend/input_copy.h"

#include "compat/tensor.h"
#include "device/checksum.h"
#include "device/memory.h"

#include <torch/csrc/autograd/function.h>

namespace shardine::detail {
namespace {

bool has_own_memory(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && tensor.has_storage() &&
         !is_wrapper(tensor);
}

std::optional<int64_t> checksum_on_host(const at::Tensor& tensor) {
  return tensor.is_cpu() && has_own_memory(tensor) && tensor.is_non_overlapping_and_dense()
             ? std::optional(checksum_of(bytes_of(tensor)))
             : std::nullopt;
}

}  // namespace

InputCopy::InputCopy(at::Tensor original, at::Tensor copy)
    : original_(std::move(original)),
      copy_(std::move(copy)),
      version_(version_of(copy_)),
      node_(copy_.grad_fn().get()),
      checksum_(checksum_on_host(copy_)) {}

void InputCopy::write_back() const {
  const bool is_seen = version_of(copy_) != version_;
  if (!is_seen && checksum_ == checksum_on_host(copy_)) {
    return;
  }
  at::Tensor values;
  if (has_own_memory(original_) && original_.sizes() == copy_.sizes()) {
    const c10::NoGradGuard no_grad;
    const at::Tensor edited = copy_.to(original_.device());
    values = original_.where(original_.to(edited.scalar_type()).eq(edited),
                             edited.to(original_.scalar_type()));
  }
  if (is_seen || !values.defined()) {
    const c10::AutoGradMode has_graph(c10::GradMode::is_enabled() &&
                                      copy_.grad_fn().get() != node_);
    if (original_.sizes() != copy_.sizes()) {
      original_.resize_(copy_.sizes());
    }
    original_.copy_(copy_);
  }
  if (values.defined()) {
    original_.variable_data().copy_(values);
  }
}

}  // namespace shardine::detail
