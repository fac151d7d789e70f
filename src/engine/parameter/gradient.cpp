#include "engine/parameter/gradient.h"

#include "base/text.h"
#include "compat/accelerator.h"
#include "compat/leaves.h"
#include "compat/tensor.h"
#include "device/memory.h"

#include <shardine/error.h>

#include <ATen/ops/empty_strided.h>

namespace shardine::detail {

void GradientState::note_arrival() {
  stream_ = stream_of(storage_.full_layout().device);
  // It may have been made on any stream, and is freed long before the backward ends.
  if (const at::Tensor& gradient = unsharded_.grad();
      stream_ && gradient.defined() && gradient.has_storage() && !is_wrapper(gradient)) {
    record_stream(gradient.storage().data_ptr(), *stream_);
  }
}

at::Tensor GradientState::take_unreduced() {
  const Layout& layout = storage_.reduce_layout();
  at::Tensor gradient = std::exchange(unsharded_.mutable_grad(), {});
  const at::Tensor earlier = std::exchange(set_aside_, {});
  if (!earlier.defined() && (!gradient.defined() || layout.describes(gradient))) {
    return gradient;
  }
  const PlainTensorScope plain;
  if (earlier.defined() && layout.describes(earlier)) {
    return gradient.defined() ? earlier.add_(gradient) : earlier;
  }
  const at::Tensor dense = at::empty_strided(storage_.spec().shape(), layout.strides,
                                             at::device(layout.device).dtype(layout.dtype));
  dense.copy_(earlier.defined() ? earlier : gradient.to_dense());
  return earlier.defined() && gradient.defined() ? dense.add_(gradient) : dense;
}

at::Tensor GradientState::take_unreduced_as_it_is() {
  const at::Tensor& gradient = unsharded_.grad();
  const bool widens = storage_.reduce_layout().dtype == at::kFloat &&
                      at::isReducedFloatingType(storage_.full_layout().dtype);
  if (widens && !set_aside_.defined() && gradient.defined() &&
      storage_.full_layout().describes(gradient)) {
    return std::exchange(unsharded_.mutable_grad(), {});
  }
  return take_unreduced();
}

at::Tensor GradientState::packed(at::Tensor gradient) const {
  if (!gradient.defined() || gradient.numel() == 0 || storage_.spec().is_by_rows()) {
    return gradient;
  }
  const PlainTensorScope plain;
  const at::Tensor flat = gradient.new_empty(gradient.numel());
  for (const auto& [packed, full] : storage_.spec().twins_in(flat, gradient)) {
    packed.copy_(full);
  }
  return flat.view({gradient.size(storage_.spec().dim()), -1});
}

void GradientState::move_unreduced_to_host() {
  restore_partial();
  if (has_unreduced()) {
    const PlainTensorScope plain;
    set_aside_ = take_unreduced().cpu();
  }
}

void GradientState::restore_partial() {
  if (!partial_.defined()) {
    return;
  }
  const PlainTensorScope plain;
  const Layout& layout = storage_.reduce_layout();
  const at::Tensor full =
      at::empty_strided(storage_.spec().shape(), layout.strides, partial_.options());
  const at::Tensor gradient = take_unreduced();
  set_aside_ = gradient.defined() ? full.copy_(gradient) : full.zero_();
  storage_.spec().shard_of(set_aside_).add_(std::exchange(partial_, {}));
}

SumTarget GradientState::partial_target() {
  if (partial_.defined()) {
    return {partial_, /*accumulate=*/true};
  }
  const PlainTensorScope plain;
  const Layout& layout = storage_.reduce_layout();
  partial_ = at::empty_strided(storage_.spec().box().sizes, storage_.shard_layout().strides,
                               at::device(layout.device).dtype(layout.dtype));
  return {partial_, /*accumulate=*/false};
}

void GradientState::set_aside() {
  if (has_unreduced()) {
    restore_partial();  // so that one stand-in shows all that is unreduced
  }
  if (set_aside_.defined() || storage_.reduce_layout().dtype != storage_.full_layout().dtype) {
    set_aside_ = take_unreduced();
  }
}

SumTarget GradientState::reduced_target() {
  if (reduced_.defined()) {
    return {binding_.local_of(reduced_), /*accumulate=*/true};
  }
  // The sum can go straight into `.grad`, unless the user's hooks must see it alone.
  const at::Tensor& handle = binding_.handle();
  if (handle.grad().defined() && !has_gradient_hooks(handle)) {
    if (at::Tensor local = binding_.local_of(handle.grad()); storage_.fits_gradient(local)) {
      reduced_ = handle.grad();
      return {std::move(local), /*accumulate=*/true};
    }
  }
  const PlainTensorScope plain;
  check_unmoved();
  reduced_ = storage_.shard_layout().device.is_cpu()
                 ? binding_.new_gradient(storage_)
                 : binding_.gradient_on(storage_.new_gradient());
  return {binding_.local_of(reduced_), /*accumulate=*/false};
}

void GradientState::check_unmoved() const {
  if (!storage_.shard_layout().describes(storage_.shard())) {
    throw Error(error_text("backward", "the weight ", title_,
                           " changed its dtype, device or layout between forward and backward. "
                           "Cast the model before the forward."));
  }
}

void GradientState::check_shard() const {
  if (has_unreduced() && !storage_.shard_layout().describes(binding_.handle())) {
    check_unmoved();
  }
}

bool GradientState::takes_any_memory() const {
  return !storage_.shard_layout().device.is_cpu() && !reduced_.defined() &&
         !binding_.handle().grad().defined();
}

void GradientState::keep_as_reduced(const at::Tensor& memory) {
  const at::Tensor shard = storage_.shard();
  check_unmoved();
  reduced_ = binding_.gradient_on(tensor_on(memory.storage(), shard.sizes(), shard.strides(),
                                            memory.scalar_type(), memory.storage_offset()));
}

void GradientState::deliver() {
  const c10::NoGradGuard no_grad;
  at::Tensor gradient = std::exchange(reduced_, {});
  const at::Tensor& handle = binding_.handle();
  if (gradient.is_same(handle.grad())) {
    bump_version(gradient);
  } else {
    gradient = run_gradient_hooks(handle, std::move(gradient));
    if (handle.grad().defined()) {
      handle.grad().add_(gradient);
    } else {
      handle.mutable_grad() = std::move(gradient);
    }
  }
  run_post_accumulate_hooks(handle);
}

void GradientState::discard() {
  hide_stand_in();
  reduced_.reset();
  set_aside_.reset();
  partial_.reset();
  unsharded_.mutable_grad().reset();
}

void GradientState::show_stand_in() {
  const at::Tensor& full = set_aside_.defined() ? set_aside_ : unsharded_.grad();
  if (!stand_in_ && (full.defined() || partial_.defined())) {
    stand_in_.emplace(binding_, unsharded_, full.defined() ? full : partial_);
    handle_hook_ = before_gradient_of(binding_.handle(), before_handle_gradient_);
  }
}

std::optional<GradientStandIn::Fate> GradientState::hide_stand_in(bool has_grown) {
  if (!stand_in_) {
    return std::nullopt;
  }
  const GradientStandIn::Fate fate = stand_in_->remove(has_grown);
  stand_in_.reset();
  handle_hook_.reset();
  if (fate != GradientStandIn::Fate::kKept) {
    discard();
  }
  return fate;
}

}  // namespace shardine::detail
