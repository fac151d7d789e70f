#include "frontend/tensor_binding.h"

#include "base/text.h"
#include "device/memory.h"
#include "engine/parameter/storage.h"

namespace shardine::detail {

at::Tensor TensorBinding::new_gradient(const ParameterStorage& storage) {
  if (last_gradient_.use_count() > 1 || !storage.fits_gradient(last_gradient_) ||
      !owns_memory_alone(last_gradient_)) {
    last_gradient_ = storage.new_gradient();
  }
  return last_gradient_;
}

// A shard's gradient must have the shard's shape, so this one can only be dropped.
at::Tensor TensorBinding::stand_in_for(const at::Tensor& /*unreduced*/) {
  return locked_like(
      shard_, error_text("backward", "the gradient of '", name_, "' is not reduced yet. Run a ",
                         "backward with gradient sync on first, or drop it with zero_grad()."));
}

void TensorBinding::expect_gradients() {
  if (std::exchange(is_trap_set_, false)) {
    if (!unsharded_.grad().defined()) {
      shard_.mutable_grad().reset();  // the module's zero_grad() has cleared the trap
    }
    unsharded_.mutable_grad().reset();
  }
}

void TensorBinding::expect_no_gradients() {
  if (is_trap_set_ || !shard_.grad().defined() || unsharded_.grad().defined()) {
    return;
  }
  if (!trap_.defined() || trap_.dtype() != unsharded_.dtype() ||
      trap_.device() != unsharded_.device()) {
    trap_ = locked_like(
        unsharded_,
        error_text(
            "gather", "the gradient of '", name_,
            "' was read from the module, but it is sharded. Give optimizers and ",
            "clipping the sharded model's parameters(), not the module's. For LibTorch's ",
            "optimizers wrap them in local_tensors(), and clip with shardine::clip_grad_norm_."));
  }
  unsharded_.mutable_grad() = trap_;
  is_trap_set_ = true;
}

}  // namespace shardine::detail
