#include "engine/parameter/storage.h"

#include "compat/storage.h"
#include "compat/tensor.h"
#include "device/memory.h"
#include "sharding/random_fills.h"

#include <ATen/ops/empty_strided.h>
#include <c10/util/strides.h>

namespace shardine::detail {

bool Layout::describes(const at::Tensor& tensor) const {
  if (tensor.layout() != at::kStrided || tensor.scalar_type() != dtype ||
      tensor.device() != device || tensor.is_conj() || tensor.is_neg() ||
      tensor.dim() != std::ssize(strides)) {
    return false;
  }
  for (int64_t dim = 0; dim < tensor.dim() && tensor.numel() > 0; ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) != strides[dim]) {
      return false;
    }
  }
  return true;
}

std::vector<int64_t> shard_strides(const ShardSpec& spec, int rank, at::MemoryFormat format) {
  const std::vector<int64_t> shape = spec.is_by_rows() ? spec.shape().vec() : spec.box(rank).sizes;
  format = spec.is_by_rows() ? format : at::MemoryFormat::Contiguous;
  if (format == at::MemoryFormat::ChannelsLast) {
    return c10::get_channels_last_strides_2d(shape);
  }
  if (format == at::MemoryFormat::ChannelsLast3d) {
    return c10::get_channels_last_strides_3d(shape);
  }
  const auto strides = c10::contiguous_strides(shape);
  return {strides.begin(), strides.end()};
}

ParameterStorage::ParameterStorage(ShardSpec spec, const Policy& policy, const Binding& binding)
    : spec_(std::move(spec)), policy_(policy), binding_(binding), shard_shape_(spec_.box().sizes) {
  set_layout(at::MemoryFormat::Contiguous);
}

void ParameterStorage::set_layout(at::MemoryFormat format) {
  const at::Tensor local = shard();
  shard_layout_ = {.dtype = local.scalar_type(),
                   .device = local.is_meta() ? policy_.home() : local.device(),
                   .strides = shard_strides(spec_, spec_.mesh().rank(), format)};
  gradient_layout_ = shard_layout_;
  gradient_layout_.dtype = gradient_dtype_of(binding_.handle());
  const auto computing_in = [&](std::optional<at::ScalarType> dtype, const Layout& otherwise) {
    return Layout{.dtype = dtype && local.is_floating_point() ? *dtype : otherwise.dtype,
                  .device = policy_.offload ? policy_.device : shard_layout_.device,
                  .strides = spec_.is_by_rows() ? shard_layout_.strides
                                                : shard_strides(spec_.resharded(1), 0,
                                                                at::MemoryFormat::Contiguous)};
  };
  full_layout_ = computing_in(policy_.precision.param_dtype, shard_layout_);
  reduce_layout_ = computing_in(policy_.precision.reduce_dtype, gradient_layout_);
  shard_bytes_.reset();
  entry_.reset();
}

void ParameterStorage::place(std::unique_ptr<StoreEntry> entry, at::DataPtr target) {
  const at::Tensor local = shard();
  const std::vector<int64_t>& strides = shard_layout_.strides;
  const PlainTensorScope plain;
  if (!holds_values()) {
    shard_bytes_ = new_bytes(0, shard_layout_.device);
    entry_ = std::move(entry);
    return;
  }
  if (target.get_context() != nullptr) {
    const bool owns_storage = shard_layout_.describes(local) && local.storage().resizable() &&
                              local.storage().nbytes() == local.nbytes();
    at::Tensor moved = tensor_on(storage_on(std::move(target), local.nbytes()), local.sizes(),
                                 strides, shard_layout_.dtype);
    moved.copy_(local);
    if (owns_storage) {
      // Aliases that the user has taken, such as a state dict, move along.
      local.storage().set_data_ptr(std::move(moved.storage().mutable_data_ptr()));
      set_resizable(local.storage(), false);
    } else {
      replace_data(local, moved);
    }
  } else if (!shard_layout_.describes(local)) {
    replace_data(local, at::empty_strided(local.sizes(), strides, local.options()).copy_(local));
  }
  shard_bytes_ = bytes_of(local);
  placed_at_ = local.const_data_ptr();
  entry_ = std::move(entry);
}

bool ParameterStorage::is_placed(const at::Tensor& shard) const {
  if (!shard_bytes_.defined() || gradient_dtype_of(binding_.handle()) != gradient_layout_.dtype) {
    return false;
  }
  if (!holds_values()) {
    return shard.scalar_type() == shard_layout_.dtype && shard.device() == shard_layout_.device;
  }
  return shard_layout_.describes(shard) && shard.is_alias_of(shard_bytes_) &&
         shard.const_data_ptr() == placed_at_ && shard.nbytes() == shard_bytes_.nbytes();
}

at::Tensor ParameterStorage::new_gradient() const {
  const PlainTensorScope plain;
  const Layout& layout = gradient_layout_;
  const bool is_pinned = is_offloaded() && policy_.offload && policy_.offload->pin_memory;
  return at::empty_strided(shard_shape_, layout.strides,
                           at::device(layout.device).dtype(layout.dtype).pinned_memory(is_pinned));
}

bool ParameterStorage::fits_gradient(const at::Tensor& local) const {
  return local.defined() && !is_wrapper(local) && local.sizes().equals(shard_shape_) &&
         gradient_layout_.describes(local);
}

std::vector<ShardSpec::Twins> ParameterStorage::twins_with(const at::Tensor& unpacked) const {
  return spec_.twins_in(elements_of(full_bytes(), full_layout_.dtype),
                        elements_of(unpacked, full_layout_.dtype).view(spec_.shape()));
}

at::Tensor ParameterStorage::unpacked_bytes() const {
  if (!is_unpacked()) {
    return full_bytes();
  }
  const PlainTensorScope plain;
  at::Tensor bytes = new_bytes(full_size(), full_layout_.device);
  for (const auto& [packed, full] : twins_with(bytes)) {
    full.copy_(packed);
  }
  return bytes;
}

// On the host even an equal value would cost a private page. A device would be waited for.
void ParameterStorage::pack_edits(const at::Tensor& unpacked) const {
  const PlainTensorScope plain;
  for (const auto& [packed, full] : twins_with(unpacked)) {
    if (!packed.is_cpu() || !packed.equal(full)) {
      packed.copy_(full);
    }
  }
}

void ParameterStorage::convert_shard(const at::Tensor& bytes) const {
  const PlainTensorScope plain;
  const at::Tensor values = elements_of(shard_bytes_, shard_layout_.dtype);
  // A copy that also casts would cast on the host, in memory that is not pinned.
  elements_of(bytes, full_layout_.dtype)
      .copy_(full_layout_.dtype == shard_layout_.dtype
                 ? values
                 : values.to(full_layout_.device, /*non_blocking=*/true),
             /*non_blocking=*/true);
}

void ParameterStorage::copy_edit_to_shard() const {
  const PlainTensorScope plain;
  const at::ScalarType dtype = full_layout_.dtype;
  const at::Tensor values = elements_of(shard_bytes_, shard_layout_.dtype);
  const at::Tensor edited = elements_of(part_of(full_bytes(), spec_.bytes(element_size())), dtype)
                                .to(shard_layout_.device);
  merge_edit(values, edited);
}

void merge_edit(const at::Tensor& shard, const at::Tensor& edited) {
  const at::ScalarType dtype = edited.scalar_type();
  shard.copy_(dtype == shard.scalar_type() ? edited
                                           : shard.where(shard.to(dtype).eq(edited), edited));
}

}  // namespace shardine::detail
