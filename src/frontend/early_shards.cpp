#include "frontend/early_shards.h"

#include "compat/storage.h"
#include "device/memory.h"
#include "frontend/distribute.h"
#include "frontend/pick_accelerator.h"
#include "sharding/shard_spec.h"

#include <shardine/detail/unit_module.h>

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

namespace shardine::detail {
namespace {

thread_local EarlyShards* building = nullptr;

/// While it lives, `empty()` gives NaN, so that a forward finds a weight that nothing has filled.
/// torch does that in its deterministic mode alone.
class NewMemoryIsMarked {
 public:
  NewMemoryIsMarked() {
    context_.setDeterministicAlgorithms(true, !is_deterministic_ || only_warns_);
    context_.setDeterministicFillUninitializedMemory(true);
  }
  NewMemoryIsMarked(const NewMemoryIsMarked&) = delete;
  NewMemoryIsMarked& operator=(const NewMemoryIsMarked&) = delete;
  ~NewMemoryIsMarked() {
    context_.setDeterministicAlgorithms(is_deterministic_, only_warns_);
    context_.setDeterministicFillUninitializedMemory(fills_);
  }

 private:
  at::Context& context_ = at::globalContext();
  bool is_deterministic_ = context_.deterministicAlgorithms();
  bool only_warns_ = context_.deterministicAlgorithmsWarnOnly();
  bool fills_ = context_.deterministicFillUninitializedMemory();
};

/// Whether sharding it now would free its memory. The others wait for the checks of the model.
bool frees_memory(const at::Tensor& weight) {
  return weight.defined() && !weight.is_meta() && weight.has_storage() && !is_locked(weight) &&
         weight.storage().use_count() == 1;
}

}  // namespace

EarlyShards::EarlyShards(const Group& group, const ShardOptions& options,
                         c10::function_ref<void()> build)
    : group_(group) {
  pick_accelerator(group, options.device, {});
  Communicator& communicator = group.communicator();
  const uint64_t errors_before = communicator.shared_errors();
  try {
    policy_.emplace(options, RankMesh(group, group.size()));
    const auto end =
        c10::make_scope_exit([outer = std::exchange(building, this)] { building = outer; });
    const NewMemoryIsMarked marked;
    build();
  } catch (...) {
    if (communicator.shared_errors() == errors_before) {
      communicator.fail(sharding_site(), summary_of_current_exception());
    }
    throw;
  }
  for (const auto& [key, entry] : shards_) {
    enter_meta_device(entry.first);
  }
}

void EarlyShards::add(const torch::nn::Module& unit) {
  const Policy& policy = policy_.value();  // NOLINT(*-optional-access)
  ModelOutline outline{.group = group_, .policy = policy, .parameters = {}, .buffers = {}};
  for (const auto& item : unit.named_parameters()) {
    if (frees_memory(item.value())) {
      outline.parameters.push_back({.name = item.key(), .tensor = item.value(), .policy = policy});
    }
  }
  check_model(outline);
  const auto take_over = [&](const ParameterOutline& parameter, at::Tensor local) {
    const at::Tensor& weight = parameter.tensor;
    shards_.try_emplace(weight.unsafeGetTensorImpl(), weight,
                        Shard(std::move(local), ShardSpec(weight.sizes(), policy.mesh, 0), group_));
    weight.set_data(locked_like(
        weight, error_text("shard", "the builder has used the weight '", parameter.name, "' of a ",
                           unit.name(), " after unit() has sharded it. Change it before unit(), ",
                           "or afterwards with the sharded model's initialize() and to().")));
  };
  distribute_model(outline, {.first_value = std::identity(), .take_over = take_over});
}

std::optional<Shard> EarlyShards::take(const at::Tensor& weight) {
  const auto entry = shards_.extract(weight.unsafeGetTensorImpl());
  return entry ? std::optional(entry.mapped().second) : std::nullopt;
}

void note_new_unit(const UnitModule& unit) {
  if (building != nullptr) {
    building->add(unit);
  }
}

}  // namespace shardine::detail
