#pragma once

#include "device/checksum.h"
#include "engine/parameter/binding.h"
#include "engine/policy.h"
#include "sharding/shard_spec.h"

#include <memory>
#include <optional>
#include <vector>

namespace shardine::detail {

/// The dtype, device and strides of a dense tensor.
struct Layout {
  at::ScalarType dtype{};
  at::Device device = at::kCPU;
  std::vector<int64_t> strides = {};

  /// Whether `tensor` is stored like this. The stride of a dimension of size 1 does not count.
  [[nodiscard]] bool describes(const at::Tensor& tensor) const;
};

/// The strides of a rank's shard. One by rows has the full tensor's in that format: dim 0 is
/// outermost in all of them, so it is one run of the full tensor's bytes. Any other is contiguous.
std::vector<int64_t> shard_strides(const ShardSpec& spec, int rank, at::MemoryFormat format);

/// A leaf's `grad_dtype`, or its own if that allows any.
inline at::ScalarType gradient_dtype_of(const at::Tensor& leaf) {
  return leaf.grad_dtype().value_or(leaf.scalar_type());
}

class WeightStore;

/// How long a store keeps an all-gathered copy that nothing has acquired yet.
enum class Retention : uint8_t {
  kNone,
  kThisPass,
  kNextPass,  ///< and beyond, for as long as no rank changes its shard
};

/// What a `WeightStore` keeps for one parameter. Each store adds members of its own.
struct StoreEntry {
  StoreEntry() = default;
  StoreEntry(const StoreEntry&) = delete;
  StoreEntry& operator=(const StoreEntry&) = delete;
  virtual ~StoreEntry() = default;

  /// The next all-gather starts from the shards.
  virtual void forget_copy() {
    is_current_copy = false;
    checksum.reset();
    retention = Retention::kNone;
  }

  /// Null if the unsharded parameter is the shard itself.
  const WeightStore* store = nullptr;
  /// The bytes of the unsharded parameter in packed form, while the store has them.
  at::Tensor memory;
  /// They are an up-to-date copy of this rank's own, in which only a checksum can show an edit.
  bool is_current_copy = false;
  /// Of that copy as it arrived, if it has been taken.
  std::optional<Checksum> checksum;
  /// Of the shard, while the user has the parameter unsharded.
  std::optional<Checksum> shard_checksum;
  /// A copy from a backward's all-gather has needed one.
  bool is_checked_in_backward = false;
  Retention retention = Retention::kNone;
  /// The parameter had a custom all-gather when it was placed.
  bool is_for_custom = false;
};

/// Where a parameter's values are stored: this rank's shard, and a store's entry for the full
/// tensor. The stores handle them as bytes.
class ParameterStorage {
 public:
  ParameterStorage(ShardSpec spec, const Policy& policy, const Binding& binding);

  [[nodiscard]] const ShardSpec& spec() const { return spec_; }
  /// The shard as the user has it now.
  [[nodiscard]] at::Tensor shard() const { return binding_.local_of(binding_.handle()); }

  /// Takes this memory format, and the dtypes and devices that follow from the shard. The shard
  /// must then be placed again.
  void set_layout(at::MemoryFormat format);
  [[nodiscard]] const Layout& shard_layout() const { return shard_layout_; }
  [[nodiscard]] const Layout& full_layout() const { return full_layout_; }
  /// Of the shard's gradient: the shard's own, but for the handle's `grad_dtype`.
  [[nodiscard]] const Layout& gradient_layout() const { return gradient_layout_; }
  /// Of the full gradient, when it is reduced.
  [[nodiscard]] const Layout& reduce_layout() const { return reduce_layout_; }
  [[nodiscard]] bool is_offloaded() const { return full_layout_.device != shard_layout_.device; }
  /// Whether the shard must be cast or moved to become part of the full tensor.
  [[nodiscard]] bool is_converted() const {
    return full_layout_.dtype != shard_layout_.dtype || is_offloaded();
  }
  /// Whether the full tensor is the shard's own memory, or there is none, so that no store has it.
  [[nodiscard]] bool is_alias() const {
    return !holds_values() || (spec_.is_replicated() && !is_converted());
  }
  [[nodiscard]] bool holds_values() const { return policy_.holds_values; }

  /// Uninitialized memory for the shard's gradient, and whether a tensor would do as that.
  [[nodiscard]] at::Tensor new_gradient() const;
  [[nodiscard]] bool fits_gradient(const at::Tensor& local) const;

  /// Moves the shard into `target`. Without one it stays where it is, if it is dense there.
  void place(std::unique_ptr<StoreEntry> entry, at::DataPtr target = {});
  /// Whether `shard` still is the memory that was placed.
  [[nodiscard]] bool is_placed(const at::Tensor& shard) const;
  /// The bytes of the placed shard.
  [[nodiscard]] const at::Tensor& shard_bytes() const { return shard_bytes_; }
  /// Null unless the shard is placed.
  [[nodiscard]] StoreEntry* entry() const { return entry_.get(); }
  /// Null unless it is placed in that store, whose entries are of this type.
  template <typename Entry>
  [[nodiscard]] Entry* entry_in(const WeightStore& store) const {
    return entry_ && entry_->store == &store ? static_cast<Entry*>(entry_.get()) : nullptr;
  }

  // The full tensor.
  [[nodiscard]] size_t element_size() const { return c10::elementSize(full_layout_.dtype); }
  [[nodiscard]] size_t full_size() const {
    return holds_values() ? spec_.numel() * element_size() : 0;
  }
  [[nodiscard]] bool has_full_bytes() const { return entry_ && entry_->memory.defined(); }
  [[nodiscard]] const at::Tensor& full_bytes() const { return entry_->memory; }

  /// The bytes that the model computes with: `full_bytes`, or a row-major copy of a packed form
  /// that is not by rows.
  [[nodiscard]] at::Tensor unpacked_bytes() const;
  /// Brings what was written to such a copy into `full_bytes`, where edits are looked for.
  void pack_edits(const at::Tensor& unpacked) const;
  [[nodiscard]] bool is_unpacked() const { return holds_values() && !spec_.is_by_rows(); }

  /// Writes the shard, as the full tensor has it, into `bytes`. It does not wait for a device.
  void convert_shard(const at::Tensor& bytes) const;
  /// Copies what has changed in this rank's part of the full tensor into the shard.
  void copy_edit_to_shard() const;

 private:
  [[nodiscard]] std::vector<ShardSpec::Twins> twins_with(const at::Tensor& unpacked) const;

  ShardSpec spec_;
  const Policy& policy_;
  const Binding& binding_;
  Layout shard_layout_;
  Layout gradient_layout_;
  Layout full_layout_;
  Layout reduce_layout_;
  at::Tensor shard_bytes_;
  std::vector<int64_t> shard_shape_;
  const void* placed_at_ = nullptr;
  std::unique_ptr<StoreEntry> entry_;
};

/// Writes an edited copy into a shard. An element that was left alone keeps the shard's precision.
void merge_edit(const at::Tensor& shard, const at::Tensor& edited);

}  // namespace shardine::detail
