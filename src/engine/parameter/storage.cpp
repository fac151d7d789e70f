#include "engine/parameter/storage.h"

#include "compat/storage.h"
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

ParameterStorage::ParameterStorage(ShardSpec spec, const Policy& policy, const Binding& binding)
    : spec_(std::move(spec)), policy_(policy), binding_(binding) {
  set_layout(at::MemoryFormat::Contiguous);
}

void ParameterStorage::set_layout(at::MemoryFormat format) {
  const at::Tensor local = shard();
  shard_layout_ = {.dtype = local.scalar_type(),
                   .device = local.is_meta() ? policy_.home() : local.device(),
                   .strides = strides_for(spec_.shape(), format)};
  const auto computing_in = [&](std::optional<at::ScalarType> dtype) {
    return Layout{.dtype = dtype && local.is_floating_point() ? *dtype : shard_layout_.dtype,
                  .device = policy_.offload ? policy_.device : shard_layout_.device,
                  .strides = shard_layout_.strides};
  };
  full_layout_ = computing_in(policy_.precision.param_dtype);
  reduce_layout_ = computing_in(policy_.precision.reduce_dtype);
  shard_bytes_.reset();
  entry_.reset();
}

void ParameterStorage::place(std::unique_ptr<StoreEntry> entry, at::DataPtr target) {
  const at::Tensor local = shard();
  const std::vector<int64_t>& strides = shard_layout_.strides;
  const PlainTensorScope plain;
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
  return shard_bytes_.defined() && shard_layout_.describes(shard) &&
         shard.is_alias_of(shard_bytes_) && shard.const_data_ptr() == placed_at_ &&
         shard.nbytes() == shard_bytes_.nbytes();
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
  // An element that was left alone keeps the precision of the shard.
  values.copy_(dtype == shard_layout_.dtype ? edited
                                            : values.where(values.to(dtype).eq(edited), edited));
}

}  // namespace shardine::detail
