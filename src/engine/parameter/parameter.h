#pragma once

#include "engine/parameter/binding.h"
#include "engine/parameter/custom_collectives.h"
#include "engine/parameter/gradient.h"
#include "engine/parameter/old_views.h"
#include "engine/parameter/storage.h"
#include "engine/parameter/unsharded.h"
#include "engine/policy.h"

#include <c10/util/FunctionRef.h>

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

namespace shardine::detail {

/// What a front end may say of a parameter after it has sharded it.
struct ParameterOptions {
  bool syncs_gradient = true;
  /// Off, replicas keep their own sums until a backward that has it on.
  bool requires_all_reduce = true;
  /// Off, the program's stream need not wait for the reduction when the backward ends.
  bool is_last_backward = true;
  std::shared_ptr<const CustomCollectives> custom = {};
  /// Unset, the sum of the gradients is divided by the number of ranks.
  std::optional<double> gradient_divisor = {};
  /// A hook on the handle steps it. See Note [Early steps].
  bool steps_in_backward = false;
  /// It is the weight of an embedding with `max_norm`.
  bool is_renormed = false;
  /// It is the bytes that a tensor subclass all-gathers. See `Policy::holds_values`.
  bool is_payload = false;
  /// The front end calls `await_uploads` before it lets the host write the shard.
  bool awaits_uploads = false;
  /// It was on the meta device, and no forward has seen its values since.
  bool may_be_unfilled = false;
  /// The group's count of agreements when it was sharded. Until it has an id, only that tells it
  /// from the same parameter of another model.
  uint64_t sharded_at = 0;
};

/// What a pass needs to know of the forwards before it.
struct ParameterUse {
  /// When the latest outermost forward first needed the parameter, on the engine's clock.
  uint64_t first = 0;
  /// When the latest forward with gradients began that might have needed it.
  uint64_t offered = 0;
  /// This replica may have changed alone, so all take rank 0's at the next opening agreement.
  bool may_differ = false;
  /// The thread of the latest forward with gradients.
  std::thread::id thread = {};
  /// Whether forwards without and with gradients edit it through `.data`; unset before the first.
  std::array<std::optional<bool>, 2> hides_edits = {};
};

/// One parameter of a sharded model. It is two tensors: the shard, which the optimizer updates, and
/// the unsharded parameter, which the model computes with. This class names it and joins its parts.
class Parameter : public std::enable_shared_from_this<Parameter> {
 public:
  /// Takes over `unsharded`, whose values are dropped.
  Parameter(std::string name, at::IntArrayRef shape, Policy policy, at::Tensor unsharded,
            std::unique_ptr<Binding> binding);

  /// Parameters that were adopted together differ only in this many low bits of their ids.
  static constexpr unsigned kBitsWithinAdoption = 24;

  /// The same on all ranks; 0 until the parameter is first adopted.
  [[nodiscard]] uint64_t id() const { return id_; }
  void set_id(uint64_t id) { id_ = id; }
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const std::string& unit_name() const { return unit_name_; }
  /// "'blocks.3.weight' of unit 'blocks.3'"
  [[nodiscard]] const std::string& title() const { return title_; }
  void rename(std::string name, std::string unit);
  /// All ranks answer alike.
  [[nodiscard]] bool has_unit_of(const Parameter& other) const {
    return id_ >> kBitsWithinAdoption == other.id_ >> kBitsWithinAdoption &&
           unit_name_ == other.unit_name_;
  }

  [[nodiscard]] const Policy& policy() const { return policy_; }
  [[nodiscard]] ParameterOptions& options() { return options_; }
  [[nodiscard]] const ParameterOptions& options() const { return options_; }
  [[nodiscard]] Binding& binding() const { return *binding_; }
  [[nodiscard]] ParameterStorage& storage() { return storage_; }
  [[nodiscard]] const ParameterStorage& storage() const { return storage_; }
  [[nodiscard]] UnshardedParameter& unsharded() { return unsharded_; }
  [[nodiscard]] const UnshardedParameter& unsharded() const { return unsharded_; }
  [[nodiscard]] GradientState& gradient() { return gradient_; }

  [[nodiscard]] const ShardSpec& spec() const { return storage_.spec(); }
  /// Where it computes.
  [[nodiscard]] at::Device device() const { return storage_.full_layout().device; }
  /// Whether a backward reduces its gradient.
  [[nodiscard]] bool syncs() const {
    return (options_.syncs_gradient || policy_.strategy == Strategy::kZero2) &&
           !(defers_all_reduce() && spec().is_replicated());
  }
  /// Whether its reduced gradient is going to the handle, and its hooks, right now.
  [[nodiscard]] bool is_delivering() const { return is_delivering_; }
  /// Whether delivering its gradient steps it.
  [[nodiscard]] bool steps_in_backward() const;
  /// Whether its reduction ends after the reduce-scatter, although there are replicas.
  [[nodiscard]] bool defers_all_reduce() const {
    return !options_.requires_all_reduce && policy_.mesh.replicas() > 1;
  }
  /// The factor of each rank's gradient in the sum.
  [[nodiscard]] double gradient_scale() const {
    return 1.0 / options_.gradient_divisor.value_or(policy_.mesh.size());
  }
  [[nodiscard]] bool has_custom_all_gather() const {
    return options_.custom && options_.custom->all_gather;
  }

  /// Takes the layout that the shard has now, in this memory format.
  void set_layout(at::MemoryFormat format);
  /// After a move: frees what it still has on an accelerator that its shard is not on.
  void free_device_memory();

  void watch_old_views(OldViews views) { old_views_ = std::move(views); }
  /// Before a forward: throws if the weight has no first values, or has lost a write.
  void check_values();
  /// Hands the reduced gradient, if there is one, to the user.
  void deliver_gradient();

  [[nodiscard]] ParameterUse& use() { return use_; }

 private:
  void move_unreduced_to_host();

  uint64_t id_ = 0;
  std::string name_;
  std::string unit_name_;
  std::string title_;
  Policy policy_;
  ParameterOptions options_;
  bool is_delivering_ = false;
  std::unique_ptr<Binding> binding_;
  ParameterStorage storage_;
  UnshardedParameter unsharded_;
  GradientState gradient_;
  OldViews old_views_;
  ParameterUse use_;
};

using ParameterList = std::vector<std::shared_ptr<Parameter>>;

/// Throws unless the engine can train this parameter.
void check_shardable(const std::string& name, const at::Tensor& tensor);

/// Hides the stand-ins of their unreduced gradients, and returns the parameters that still have
/// one. Throws if one was lost.
ParameterList hide_stand_ins(const ParameterList& parameters, bool has_grown = false);
void show_stand_ins(const ParameterList& parameters);

/// Runs `action` while the handles show their reduced gradients alone.
void with_reduced_gradients(const ParameterList& parameters, c10::function_ref<void()> action);

}  // namespace shardine::detail
