#include "engine/parameter/unsharded.h"

#include "comm/exchanges.h"
#include "compat/tensor.h"
#include "device/memory.h"

namespace shardine::detail {

UnshardedParameter::UnshardedParameter(at::Tensor tensor, const ParameterStorage& storage,
                                       Binding& binding, const std::string& title)
    : tensor_(std::move(tensor)),
      storage_(storage),
      binding_(binding),
      title_(title),
      requires_grad_(tensor_.requires_grad()) {
  tensor_.mutable_grad().reset();
  follow_layout();
  binding_.set_idle(true);
}

std::string UnshardedParameter::locked_error() const {
  return error_text("gather", "the weight ", title_,
                    " was read while it is sharded. It is unsharded in that unit's forward, and in "
                    "the backward of what that forward returns. Call the unit itself, return from "
                    "it every tensor that the loss depends on, or put the read between unshard() "
                    "and reshard(). Keep the weight, and not a view of it. If "
                    "set_unshard_in_backward is off for that unit, turn it on.");
}

void UnshardedParameter::follow_title() { lockable_->set_error(locked_error()); }

void UnshardedParameter::follow_layout() {
  lockable_ = std::make_unique<LockableStorage>(storage_.full_layout().device, storage_.full_size(),
                                                locked_error());
  binding_.release_values();
  restore_tensor();
  // With a grad_dtype, autograd adds up micro-batches in the dtype that they are reduced in.
  const bool has_grad_dtype = storage_.gradient_layout().dtype != storage_.shard_layout().dtype;
  const Layout& layout = has_grad_dtype ? storage_.reduce_layout() : storage_.full_layout();
  if (tensor_.grad_dtype() != layout.dtype && !tensor_.grad().defined()) {
    tensor_.set_grad_dtype(layout.dtype);
  }
}

void UnshardedParameter::lock() {
  lockable_->lock();
  binding_.release_values();
}

void UnshardedParameter::restore_tensor() {
  const PlainTensorScope plain;
  const Layout& layout = storage_.full_layout();
  tensor_.set_data(tensor_on(storage(), storage_.spec().shape(), layout.strides, layout.dtype));
}

void UnshardedParameter::follow_handle() {
  const at::Tensor& handle = binding_.handle();
  if (handle.scalar_type() != storage_.shard_layout().dtype) {
    return;  // it is yet to be placed
  }
  // A forward freezes the unsharded parameter, and C++ users may freeze either of the two.
  const at::Tensor& changed = handle.requires_grad() != requires_grad_ ? handle : tensor_;
  requires_grad_ = changed.requires_grad();
  if (tensor_.requires_grad() != handle.requires_grad()) {
    tensor_.set_requires_grad(requires_grad_);
    handle.set_requires_grad(requires_grad_);
  }
  share_version_counter(tensor_, handle);
}

void UnshardedParameter::absorb_assignment() {
  const Layout& layout = storage_.full_layout();
  const at::IntArrayRef shape = storage_.spec().shape();
  const bool fits = tensor_.sizes() == shape && tensor_.scalar_type() == layout.dtype;
  if (fits && tensor_.has_storage() && tensor_.storage().is_alias_of(storage()) &&
      layout.describes(tensor_)) {
    return;
  }
  const PlainTensorScope plain;
  const at::Tensor assigned = tensor_.variable_data();
  restore_tensor();
  if (!fits) {
    throw Error(error_text(
        "forward", "the weight ", title_, " was replaced by a tensor of ",
        describe(assigned.sizes(), assigned.scalar_type()), "; it is ",
        describe(shape, layout.dtype),
        ". Change shapes and dtypes before sharding, or cast the model outside forward."));
  }
  tensor_.variable_data().copy_(assigned.clone());
  expected_version_ = -1;
}

void UnshardedParameter::absorb_edits() {
  absorb_assignment();
  if (storage_.is_unpacked() && lockable_->memory().defined() && storage_.has_full_bytes()) {
    storage_.pack_edits(lockable_->memory());
  }
}

bool UnshardedParameter::shows_an_edit() const { return version_of(tensor_) != expected_version_; }

void UnshardedParameter::expect_no_edit() { expected_version_ = version_of(tensor_); }

void UnshardedParameter::acquire() {
  if (acquisitions_ == 0) {
    lockable_->unlock(storage_.unpacked_bytes());
  }
  ++acquisitions_;
  resume();
  show();
}

void UnshardedParameter::release() {
  if (--acquisitions_ == 0) {
    binding_.withdraw();
    if (after_release_ != Residency::kKeptReadable) {
      lock();
    }
  }
  pause();
  hide();
}

void UnshardedParameter::pause() {
  if (--users_ == 0) {
    binding_.set_idle(true);
  }
}

void UnshardedParameter::resume() {
  if (users_++ == 0) {
    binding_.set_idle(false);
  }
}

void UnshardedParameter::borrow(const at::Tensor& values) {
  const PlainTensorScope plain;
  tensor_.set_data(values);
  resume();
  show();
}

void UnshardedParameter::give_back() {
  binding_.withdraw();
  restore_tensor();
  pause();
  hide();
}

void UnshardedParameter::stop_keeping(Residency residency) {
  if (after_release_ <= residency &&
      std::exchange(after_release_, Residency::kSharded) == Residency::kKeptReadable &&
      acquisitions_ == 0) {
    lock();
  }
}

void UnshardedParameter::show() {
  if (shows_++ == 0) {
    binding_.show_unsharded();
  }
}

void UnshardedParameter::hide() {
  if (--shows_ == 0) {
    binding_.show_shard();
  }
}

}  // namespace shardine::detail
