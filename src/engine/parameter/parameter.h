#pragma once

// Note [Wholes]
// A parameter is two tensors. The shard owns this rank's rows and the reduced gradient. The whole
// is the leaf that forward and backward compute with; graphs keep it and its views, so its storage
// object never changes, and only the memory behind it comes and goes. While nothing holds the
// parameter the storage is locked, and reading it throws an error that names the remedy.
//
// Both share one version counter, so a step between forward and backward raises as it does in
// plain autograd.

#include "engine/parameter/binding.h"
#include "engine/parameter/gradient_stand_in.h"
#include "engine/parameter/old_views.h"
#include "engine/policy.h"
#include "engine/route/reduction.h"
#include "sharding/shard_spec.h"

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace shardine::detail {

struct GatheredWhole;
struct SharedWhole;

class Parameter : public std::enable_shared_from_this<Parameter> {
 public:
  /// Takes over `whole`, whose values are dropped.
  Parameter(std::string name, at::IntArrayRef shape, const Policy& policy, at::Tensor whole,
            std::unique_ptr<Binding> binding);
  Parameter(const Parameter&) = delete;
  Parameter& operator=(const Parameter&) = delete;
  ~Parameter();

  [[nodiscard]] const std::string& name() const { return name_; }
  void rename(std::string name, const std::string& unit);
  /// "'blocks.3.weight' of unit 'blocks.3'"
  [[nodiscard]] const std::string& title() const { return title_; }
  [[nodiscard]] const Policy& policy() const { return policy_; }
  [[nodiscard]] const ShardSpec& spec() const { return spec_; }
  [[nodiscard]] const at::Tensor& whole() const { return whole_; }
  [[nodiscard]] Binding& binding() const { return *binding_; }
  /// This rank's rows as the user has them now.
  [[nodiscard]] at::Tensor shard() const { return binding_->local_of(binding_->handle()); }

  /// Before a forward: throws if the weight has no first values, or has lost a write.
  void check_values();

  // Placement: where the engine expects the rows to be.

  /// Whether `shard` still is the memory that was placed.
  [[nodiscard]] bool is_placed(const at::Tensor& shard) const;
  /// Takes this memory format, and the dtype and device that follow from the shard.
  void set_layout(at::MemoryFormat format);
  /// Moves the rows into `target`. Without one they stay where they are, if they are dense there.
  void place(at::DataPtr target = {});
  /// Lets go of the placed rows, the whole and its gradient. The next forward places it anew.
  void unplace();
  /// The bytes of this rank's rows.
  [[nodiscard]] const at::Tensor& rows() const { return rows_; }
  /// Where the whole lies.
  [[nodiscard]] at::Device device() const { return device_; }
  [[nodiscard]] bool is_offloaded() const { return device_ != home_; }
  /// Whether the rows must be cast or moved to become part of the whole.
  [[nodiscard]] bool is_converted() const { return dtype_ != shard_dtype_ || is_offloaded(); }
  /// Whether the whole is the shard's own memory.
  [[nodiscard]] bool is_alias() const { return spec_.is_replicated() && !is_converted(); }
  /// Writes this rank's rows, as the whole has them, into `bytes`. It does not wait for a device.
  void convert_rows(const at::Tensor& bytes) const;
  // Of the whole:
  [[nodiscard]] size_t element_size() const { return c10::elementSize(dtype_); }
  [[nodiscard]] size_t whole_bytes() const { return spec_.numel() * element_size(); }
  [[nodiscard]] Range bytes(int rank) const { return spec_.bytes(rank, element_size()); }
  /// Brings `requires_grad` and the version counter of the whole in line with the handle.
  void follow_handle();

  // The whole. `memory` must be there before the first hold.

  /// Between these the module shows the whole, which stays locked unless it is also held.
  void show();
  void hide();
  void hold();
  void drop();
  [[nodiscard]] bool is_held() const { return holds_ > 0; }
  /// Keeps a held whole readable after its last drop.
  void pin() { is_pinned_ = true; }
  void unpin();
  [[nodiscard]] bool is_pinned() const { return is_pinned_; }
  [[nodiscard]] const c10::Storage& storage() const { return storage_; }
  /// Turns `weight.data = ...` into an edit in place.
  void absorb_assignment();
  /// Whether there was such an assignment, or a write that autograd saw, since `expect_no_edit`.
  [[nodiscard]] bool shows_an_edit() const { return version_ != whole_._version(); }
  void expect_no_edit() { version_ = whole_._version(); }
  /// Copies what has changed in this rank's rows of the whole into the shard.
  void keep_edit(int rank) const;

  // The gradient.

  [[nodiscard]] bool syncs() const {
    return syncs_gradient || policy_.strategy == Strategy::kZero2;
  }
  [[nodiscard]] bool has_gradient() const {
    return whole_.grad().defined() || unreduced_.defined();
  }
  /// Moves a gradient that stays on this rank into the dtype that it will be reduced in.
  void set_gradient_aside();
  [[nodiscard]] bool has_reduced_gradient() const { return incoming_.defined(); }
  /// Takes the whole's gradient, if there is one.
  Reduction reduction(int ranks);
  /// Hands the reduced gradient to the handle, and runs the user's hooks.
  void deliver_gradient();
  void forget_reduced_gradient() { incoming_.reset(); }
  void discard_gradient();
  /// Between these the handle shows a gradient that stays on this rank. See `GradientStandIn`.
  void show_unreduced();
  /// Drops that gradient unless the user has kept it. `has_grown` says that autograd has just
  /// added to it. Returns nothing if none was shown.
  std::optional<GradientStandIn::Fate> hide_unreduced(bool has_grown = false);

  /// The same on all ranks; 0 until the parameter is first adopted.
  uint64_t id = 0;
  /// When the latest outermost forward first needed it, and which forward that was.
  uint64_t first_use = 0;
  uint64_t last_pass = 0;
  /// The latest pass in which a gradient arrived.
  uint64_t arrived_in = 0;
  bool syncs_gradient = true;
  std::optional<double> gradient_divisor;
  /// It is the weight of an embedding with `max_norm`.
  bool is_renormed = false;
  /// It was on the meta device, and no forward has seen its values since.
  bool may_be_unfilled = false;
  OldViews old_views;
  /// Opens a backward that reaches the handle itself, as that of a penalty on the shard does. The
  /// stand-in must be gone by then.
  std::function<void()> open_backward;
  /// Its unit is not resharded between this forward and backward.
  bool is_kept = false;

  /// The bytes of the whole, while the exchange has them.
  at::Tensor memory;
  /// What the exchange keeps of it. Neither is set for an alias.
  std::shared_ptr<SharedWhole> shared;
  std::shared_ptr<GatheredWhole> gathered;

 private:
  void unlock();
  void lock();
  void take_memory_back();
  void restore_whole();
  Reduction::Target gradient_target();
  [[nodiscard]] bool has_layout(const at::Tensor& tensor, at::ScalarType dtype,
                                at::Device device) const;
  [[nodiscard]] bool lies_as_shard(const at::Tensor& tensor) const {
    return has_layout(tensor, shard_dtype_, home_);
  }
  /// The whole's gradient with what was set aside, dense and in the dtype of the reduction.
  at::Tensor take_gradient();

  std::string name_;
  std::string unit_;
  std::string title_;
  std::string locked_text_;
  Policy policy_;
  ShardSpec spec_;
  at::Tensor whole_;
  std::unique_ptr<Binding> binding_;
  at::ScalarType dtype_{};
  at::ScalarType shard_dtype_{};
  at::ScalarType reduce_dtype_{};
  at::Device device_ = at::kCPU;
  at::Device home_ = at::kCPU;  ///< of the shard
  int64_t version_ = 0;
  std::vector<int64_t> strides_;
  c10::Storage storage_;
  at::Tensor rows_;
  const void* placed_at_ = nullptr;
  bool requires_grad_;
  int shows_ = 0;
  int holds_ = 0;
  bool is_pinned_ = false;
  at::Tensor lent_;  ///< the memory behind the whole while it is unlocked
  /// Earlier memory that a NumPy array may still point into.
  std::shared_ptr<std::vector<at::Tensor>> exported_;
  at::Tensor unreduced_;  ///< see `set_gradient_aside`
  std::optional<GradientStandIn> stand_in_;
  std::shared_ptr<void> stand_in_hook_;
  at::Tensor incoming_;  ///< the gradient that this backward sums into
};

using ParameterList = std::vector<std::shared_ptr<Parameter>>;

/// Hides the unreduced gradients of all, and returns those that have one. Throws if one was lost.
ParameterList hide_unreduced(const ParameterList& parameters, bool has_grown = false);

/// Strides for `shape` in that format. Dim 0 is outermost in all of them, so rows are contiguous.
std::vector<int64_t> strides_for(at::IntArrayRef shape, at::MemoryFormat format);

}  // namespace shardine::detail
