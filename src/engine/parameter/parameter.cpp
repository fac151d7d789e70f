#include "engine/parameter/parameter.h"

#include "comm/collectives.h"
#include "compat/autograd.h"
#include "compat/storage.h"
#include "device/memory.h"
#include "engine/parameter/unfilled.h"
#include "sharding/random_fills.h"

#include <ATen/ops/empty_strided.h>
#include <c10/util/strides.h>
#include <torch/csrc/autograd/variable.h>

namespace shardine::detail {

namespace variable = torch::autograd::impl;

std::vector<int64_t> strides_for(at::IntArrayRef shape, at::MemoryFormat format) {
  if (format == at::MemoryFormat::ChannelsLast) {
    return c10::get_channels_last_strides_2d(shape);
  }
  if (format == at::MemoryFormat::ChannelsLast3d) {
    return c10::get_channels_last_strides_3d(shape);
  }
  const auto strides = c10::contiguous_strides(shape);
  return {strides.begin(), strides.end()};
}

Parameter::Parameter(std::string name, at::IntArrayRef shape, const Policy& policy,
                     at::Tensor whole, std::unique_ptr<Binding> binding)
    : policy_(policy),
      spec_(shape, policy.mesh),
      whole_(std::move(whole)),
      binding_(std::move(binding)),
      requires_grad_(whole_.requires_grad()) {
  rename(std::move(name), "");
  may_be_unfilled = shard().is_meta();
  whole_.mutable_grad().reset();
  set_layout(at::MemoryFormat::Contiguous);
}

Parameter::~Parameter() { lock(); }

void Parameter::rename(std::string name, const std::string& unit) {
  name_ = std::move(name);
  unit_ = unit;
  title_ =
      unit.empty() ? c10::str("'", name_, "'") : c10::str("'", name_, "' of unit '", unit, "'");
  locked_text_ =
      error_text("gather", "the weight ", title_,
                 " was read while it is sharded. It is whole in that unit's forward, and in ",
                 "the backward of what that forward returns. Call the unit itself, return from it "
                 "every tensor that the loss ",
                 "depends on, or put the read between unshard() and reshard().");
  if (storage_ && holds_ == 0 && !is_pinned_) {
    lock();
  }
}

void Parameter::check_values() {
  old_views.check(binding_->handle(), title_);
  if (may_be_unfilled) {
    const at::Tensor local = shard();
    if (is_unfilled(local)) {
      refuse_unfilled("the weight " + title_);
    }
    may_be_unfilled = local.is_meta();
  }
}

bool Parameter::has_layout(const at::Tensor& tensor, at::ScalarType dtype,
                           at::Device device) const {
  if (tensor.layout() != at::kStrided || tensor.scalar_type() != dtype ||
      tensor.device() != device || tensor.is_conj() || tensor.is_neg()) {
    return false;
  }
  for (int64_t dim = 0; dim < tensor.dim() && tensor.numel() > 0; ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) != strides_[dim]) {
      return false;
    }
  }
  return true;
}

bool Parameter::is_placed(const at::Tensor& shard) const {
  return rows_.defined() && lies_as_shard(shard) && shard.is_alias_of(rows_) &&
         shard.const_data_ptr() == placed_at_ && shard.nbytes() == rows_.nbytes();
}

void Parameter::set_layout(at::MemoryFormat format) {
  const at::Tensor local = shard();
  shard_dtype_ = local.scalar_type();
  const auto or_own = [&](std::optional<at::ScalarType> dtype) {
    return local.is_floating_point() ? dtype.value_or(shard_dtype_) : shard_dtype_;
  };
  dtype_ = or_own(policy_.precision.param_dtype);
  reduce_dtype_ = or_own(policy_.precision.reduce_dtype);
  home_ = local.is_meta() ? policy_.home() : local.device();
  device_ = policy_.offload ? policy_.device : home_;
  strides_ = strides_for(spec_.shape(), format);
  if (storage_) {
    lock();  // for graphs of the old layout
  }
  storage_ = storage_on(at::DataPtr(nullptr, device_), whole_bytes());
  restore_whole();
  lock();
  memory.reset();
  shared.reset();
  gathered.reset();
}

void Parameter::restore_whole() {
  const PlainTensorScope plain;
  whole_.set_data(tensor_on(storage_, spec_.shape(), strides_, dtype_));
}

void Parameter::place(at::DataPtr target) {
  const at::Tensor local = shard();
  const PlainTensorScope plain;
  if (target.get_context() != nullptr) {
    const bool owns_storage = lies_as_shard(local) && local.storage().resizable() &&
                              local.storage().nbytes() == local.nbytes();
    at::Tensor moved = tensor_on(storage_on(std::move(target), local.nbytes()), local.sizes(),
                                 strides_, shard_dtype_);
    moved.copy_(local);
    if (owns_storage) {
      // Aliases that the user has taken, such as a state dict, move along.
      c10::StorageImpl& storage = *local.storage().unsafeGetStorageImpl();
      storage.set_data_ptr(std::move(moved.storage().mutable_data_ptr()));
      storage.set_resizable(false);
    } else {
      replace_data(local, moved);
    }
  } else if (!lies_as_shard(local)) {
    replace_data(local, at::empty_strided(local.sizes(), strides_, local.options()).copy_(local));
  }
  rows_ = bytes_of(local);
  placed_at_ = local.const_data_ptr();
}

void Parameter::unplace() {
  binding_->expect_gradients();
  binding_->forget_last_gradient();
  discard_gradient();
  unpin();
  is_kept = false;
  rows_.reset();
  set_layout(at::MemoryFormat::Contiguous);
}

void Parameter::convert_rows(const at::Tensor& bytes) const {
  const PlainTensorScope plain;
  const at::Tensor rows = elements_of(rows_, shard_dtype_);
  // A copy that also casts would cast on the host, in memory that is not pinned.
  elements_of(bytes, dtype_)
      .copy_(dtype_ == shard_dtype_ ? rows : rows.to(device_, /*non_blocking=*/true),
             /*non_blocking=*/true);
}

void Parameter::keep_edit(int rank) const {
  const PlainTensorScope plain;
  const at::Tensor rows = elements_of(rows_, shard_dtype_);
  const at::Tensor edited = elements_of(part_of(memory, bytes(rank)), dtype_).to(home_);
  // An element that was left alone keeps the precision of the shard.
  rows.copy_(dtype_ == shard_dtype_ ? edited : rows.where(rows.to(dtype_).eq(edited), edited));
}

void Parameter::follow_handle() {
  const at::Tensor& handle = binding_->handle();
  if (handle.scalar_type() != shard_dtype_) {
    return;  // it is yet to be placed
  }
  // A forward freezes the whole, and C++ users may freeze either of the two.
  const at::Tensor& changed = handle.requires_grad() != requires_grad_ ? handle : whole_;
  requires_grad_ = changed.requires_grad();
  if (whole_.requires_grad() != handle.requires_grad()) {
    whole_.set_requires_grad(requires_grad_);
    handle.set_requires_grad(requires_grad_);
  }
  if (!handle.is_inference()) {
    variable::set_version_counter(whole_, variable::version_counter(handle));
  }
}

void Parameter::show() {
  if (shows_++ == 0) {
    binding_->show_whole();
  }
}

void Parameter::hide() {
  if (--shows_ == 0) {
    binding_->show_shard();
  }
}

void Parameter::hold() {
  if (holds_++ == 0) {
    unlock();
  }
  show();
}

void Parameter::drop() {
  if (--holds_ == 0 && !is_pinned_) {
    lock();
  }
  hide();
}

void Parameter::unpin() {
  if (std::exchange(is_pinned_, false) && holds_ == 0) {
    lock();
  }
}

void Parameter::unlock() {
  take_memory_back();
  unlock_storage(storage_);
  lent_ = memory;
  storage_.set_data_ptr_noswap(borrowed_memory(lent_.mutable_data_ptr(), exported_, device_));
}

void Parameter::lock() {
  take_memory_back();
  storage_.set_data_ptr_noswap(exported_ ? borrowed_memory(nullptr, exported_, storage_.device())
                                         : at::DataPtr(nullptr, storage_.device()));
  lock_storage(storage_, locked_text_);
}

// `numpy()` keeps the storage and a raw pointer, and makes the storage unresizable to protect it.
void Parameter::take_memory_back() {
  const at::Tensor lent = std::exchange(lent_, {});
  if (storage_.use_count() <= 2) {  // this and the whole
    exported_.reset();
  } else if (!storage_.resizable() && lent.defined()) {
    exported_ = exported_ ? exported_ : std::make_shared<std::vector<at::Tensor>>();
    exported_->push_back(lent);
  }
  storage_.unsafeGetStorageImpl()->set_resizable(true);
}

void Parameter::absorb_assignment() {
  const bool fits = whole_.sizes() == spec_.shape() && whole_.scalar_type() == dtype_;
  if (fits && whole_.has_storage() && whole_.storage().is_alias_of(storage_) &&
      has_layout(whole_, dtype_, device_)) {
    return;
  }
  const PlainTensorScope plain;
  const at::Tensor assigned = whole_.variable_data();
  restore_whole();
  if (!fits) {
    throw Error(error_text(
        "forward", "the weight ", title_, " was replaced by a tensor of ",
        describe(assigned.sizes(), assigned.scalar_type()), "; it is ",
        describe(spec_.shape(), dtype_),
        ". Change shapes and dtypes before sharding, or cast the model outside forward."));
  }
  whole_.variable_data().copy_(assigned.clone());
  version_ = -1;
}

at::Tensor Parameter::take_gradient() {
  at::Tensor gradient = std::exchange(whole_.mutable_grad(), {});
  const at::Tensor earlier = std::exchange(unreduced_, {});
  if (!earlier.defined() && (!gradient.defined() || has_layout(gradient, reduce_dtype_, device_))) {
    return gradient;
  }
  const PlainTensorScope plain;
  if (earlier.defined() && has_layout(earlier, reduce_dtype_, device_)) {
    return gradient.defined() ? earlier.add_(gradient) : earlier;
  }
  const at::Tensor dense =
      at::empty_strided(spec_.shape(), strides_, at::device(device_).dtype(reduce_dtype_));
  dense.copy_(earlier.defined() ? earlier : gradient.to_dense());
  return earlier.defined() && gradient.defined() ? dense.add_(gradient) : dense;
}

void Parameter::set_gradient_aside() {
  if (reduce_dtype_ != dtype_) {
    unreduced_ = take_gradient();
  }
}

Reduction Parameter::reduction(int ranks) {
  return {.spec = spec_,
          .dtype = reduce_dtype_,
          .device = device_,
          .scale = 1.0 / gradient_divisor.value_or(ranks),
          .gradient = take_gradient(),
          .target = [self = shared_from_this()] { return self->gradient_target(); },
          .unit = unit_};
}

Reduction::Target Parameter::gradient_target() {
  if (incoming_.defined()) {
    return {.rows = binding_->local_of(incoming_), .accumulate = true};
  }
  // The user's hooks must see this backward's gradient alone.
  const at::Tensor& handle = binding_->handle();
  if (handle.grad().defined() && variable::hooks(handle).empty()) {
    if (at::Tensor rows = binding_->local_of(handle.grad());
        rows.defined() && lies_as_shard(rows) && rows.nbytes() == rows_.nbytes()) {
      incoming_ = handle.grad();
      return {.rows = std::move(rows), .accumulate = true};
    }
  }
  incoming_ = binding_->new_gradient();
  at::Tensor rows = binding_->local_of(incoming_);
  if (!lies_as_shard(rows) || rows.nbytes() != rows_.nbytes()) {
    throw Error(error_text("backward", "the weight ", title_,
                           " changed its dtype, device or layout between ",
                           "forward and backward. Cast the model before the forward."));
  }
  return {.rows = std::move(rows), .accumulate = false};
}

void Parameter::deliver_gradient() {
  if (!incoming_.defined()) {
    return;
  }
  old_views.lock(title_);
  const c10::NoGradGuard no_grad;
  at::Tensor gradient = std::exchange(incoming_, {});
  const at::Tensor& handle = binding_->handle();
  if (gradient.is_same(handle.grad())) {
    variable::bump_version(gradient);
  } else {
    for (const auto& hook : variable::hooks(handle)) {
      gradient = (*hook)({gradient})[0];
    }
    if (handle.grad().defined()) {
      handle.grad().add_(gradient);
    } else {
      handle.mutable_grad() = std::move(gradient);
    }
  }
  if (const auto& hook = variable::post_acc_grad_hooks(handle)) {
    (*hook)(handle);
  }
}

void Parameter::show_unreduced() {
  if (!stand_in_ && has_gradient()) {
    stand_in_.emplace(*binding_, whole_, unreduced_.defined() ? unreduced_ : whole_.grad());
    stand_in_hook_ = before_gradient_of(binding_->handle(), open_backward);
  }
}

std::optional<GradientStandIn::Fate> Parameter::hide_unreduced(bool has_grown) {
  if (!stand_in_) {
    return std::nullopt;
  }
  const GradientStandIn::Fate fate = stand_in_->remove(has_grown);
  stand_in_.reset();
  stand_in_hook_.reset();
  if (fate != GradientStandIn::Fate::kKept) {
    discard_gradient();
  }
  return fate;
}

ParameterList hide_unreduced(const ParameterList& parameters, bool has_grown) {
  ParameterList kept;
  std::shared_ptr<Parameter> changed;
  for (const auto& parameter : parameters) {
    const auto fate = parameter->hide_unreduced(has_grown);
    if (fate == GradientStandIn::Fate::kKept) {
      kept.push_back(parameter);
    } else if (fate == GradientStandIn::Fate::kChanged) {
      changed = parameter;
    }
  }
  if (changed) {
    for (const auto& parameter : kept) {
      parameter->show_unreduced();
    }
    throw Error(error_text("backward", "the gradient of ", changed->title(), " was replaced or ",
                           "edited while it was not reduced, and is lost. Change gradients after ",
                           "a backward with gradient sync on."));
  }
  return kept;
}

void Parameter::discard_gradient() {
  hide_unreduced();
  incoming_.reset();
  unreduced_.reset();
  whole_.mutable_grad().reset();
}

}  // namespace shardine::detail
