#include "frontend/shard_module.h"

#include "compat/tensor.h"
#include "device/memory.h"
#include "engine/engine.h"
#include "engine/parameter/unfilled.h"
#include "frontend/distribute.h"
#include "frontend/late_parameters.h"
#include "frontend/pick_accelerator.h"
#include "frontend/tensor_binding.h"
#include "sharding/random_fills.h"

#include <shardine/detail/unit_module.h>

#include <ATen/ops/empty_strided.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/nn/modules/embedding.h>

#include <unordered_map>
#include <unordered_set>

namespace shardine::detail {
namespace {

/// A unit of a module, before anything is changed.
struct UnitOutline {
  std::string name;
  UnitModule* marker = nullptr;
  std::vector<NamedTensor> parameters = {};
  /// Those of embeddings with `max_norm`.
  std::vector<at::Tensor> renormed = {};
  std::vector<UnitOutline> children = {};

  [[nodiscard]] Policy policy(ShardOptions options, const RankMesh& ranks) const {
    if (marker != nullptr) {
      options.mp_policy = marker->mp_policy.value_or(options.mp_policy);
    }
    return {options, ranks};
  }
};

template <typename Embedding>
void note_renormed(UnitOutline& unit, const torch::nn::Module& module) {
  const auto* marker = dynamic_cast<const UnitModule*>(&module);
  const auto* embedding =
      dynamic_cast<const Embedding*>(marker != nullptr ? &marker->inner() : &module);
  if (embedding != nullptr && embedding->options.max_norm()) {
    unit.renormed.push_back(embedding->weight);
  }
}

void outline_into(UnitOutline& unit, const torch::nn::Module& module, const std::string& prefix) {
  for (const auto& item : module.named_parameters(/*recurse=*/false)) {
    unit.parameters.push_back({prefix + item.key(), item.value()});
  }
  note_renormed<torch::nn::EmbeddingImpl>(unit, module);
  note_renormed<torch::nn::EmbeddingBagImpl>(unit, module);
  for (const auto& child : module.named_children()) {
    const std::string name = prefix + child.key();
    auto* marker = dynamic_cast<UnitModule*>(child.value().get());
    UnitOutline& owner =
        marker != nullptr ? unit.children.emplace_back(UnitOutline{.name = name, .marker = marker})
                          : unit;
    outline_into(owner, *child.value(), name + ".");
  }
}

/// "torch::nn::SequentialImpl" is known to its users as "Sequential".
std::string short_name_of(const torch::nn::Module& module) {
  std::string name = module.name().substr(0, module.name().find('<'));
  name.erase(0, name.rfind(':') + 1);
  if (name.ends_with("Impl")) {
    name.erase(name.rfind("Impl"));
  }
  return name;
}

std::vector<NamedTensor> listed(const torch::OrderedDict<std::string, at::Tensor>& tensors) {
  std::vector<NamedTensor> list;
  for (const auto& item : tensors) {
    list.push_back({item.key(), item.value()});
  }
  return list;
}

template <typename Kind>
std::vector<NamedTensor> listed(const torch::jit::slot_list_impl<Kind>& slots) {
  std::vector<NamedTensor> list;
  for (const auto& slot : slots) {
    list.push_back({slot.name, slot.value});
  }
  return list;
}

/// Memory for what was on the meta device.
at::Tensor blank_like(const at::Tensor& meta, at::Device device) {
  at::Tensor blank = at::empty_strided(meta.sizes(), meta.strides(), meta.options().device(device));
  mark_unfilled(blank);
  return blank;
}

/// The module's tensor becomes the unsharded parameter.
std::shared_ptr<Parameter> parameter_for(const ParameterOutline& outline, at::Tensor shard) {
  const at::Tensor& full = outline.tensor;
  const bool has_values = !shard.is_meta();
  shard = has_values ? shard : blank_like(shard, outline.policy.home());
  shard.set_requires_grad(full.requires_grad());
  if (gradient_dtype_of(full) != full.scalar_type()) {
    shard.set_grad_dtype(gradient_dtype_of(full));
  }
  OldViews old_views(full, shard);
  if (full.is_meta()) {  // this memory is replaced before it is touched
    leave_meta_device(full, at::empty_strided(full.sizes(), full.strides(), full.scalar_type()));
  }
  auto parameter =
      std::make_shared<Parameter>(outline.name, full.sizes(), outline.policy, full,
                                  std::make_unique<TensorBinding>(outline.name, shard, full));
  parameter->options().may_be_unfilled = !has_values;
  parameter->watch_old_views(std::move(old_views));
  draw_as_full_tensor(shard, parameter->spec());
  return parameter;
}

/// A norm with this buffer needs its weights in the dtype of its statistics, so they are not cast.
constexpr std::string_view kRunningMean = "running_mean";

std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

class ModuleSharder {
 public:
  // NOLINTNEXTLINE(*-pass-by-value): two members take the group
  ModuleSharder(const Group& group, const ShardOptions& options, EarlyShards* built)
      : group_(group), options_(options), ranks_(group, group.size()), built_(built) {}

  template <typename Module>
  ShardedModule shard(const Module& module, const UnitOutline& root) {
    auto list_buffers = buffer_lister(module);
    const std::vector<NamedTensor> buffers = listed(module.named_buffers());
    std::vector<at::Device> devices;
    for (const auto& [name, tensor] : listed(module.named_parameters())) {
      devices.push_back(tensor.device());
    }
    pick_accelerator(group_, options_.device, devices);
    for (const auto& [name, buffer] : buffers) {
      if (name.substr(name.rfind('.') + 1) == kRunningMean) {
        norms_.insert(module_of(name));
      }
    }
    distribute(root, buffers);
    ShardedModule sharded{.group = group_,
                          .root = make_unit(root),
                          .shards = {},
                          .ties = {},
                          .buffers = buffers,
                          .is_offloaded = options_.offload_policy.has_value()};
    sharded.root->shards_after_forward = 1;
    sharded.root->buffers = std::move(list_buffers);
    TensorSet tensors;
    std::unordered_set<const Parameter*> seen;
    for (const auto& [name, tensor] : listed(module.named_parameters())) {
      tensors.insert(tensor.unsafeGetTensorImpl());
      const auto& parameter = parameter_of(tensor);
      (seen.insert(parameter.get()).second ? sharded.shards : sharded.ties)
          .emplace_back(name, Shard(parameter->storage().shard(), parameter->spec(), group_));
    }
    sharded.root->check_module = late_parameter_check(module, std::move(tensors));
    sharded.root->engine->adopt_replicas(sharded.root, [](bool /*is_local*/) {});
    return sharded;
  }

 private:
  void list_parameters(const UnitOutline& unit, std::vector<ParameterOutline>& list) const {
    const Policy policy = unit.policy(options_, ranks_);
    for (const auto& [name, tensor] : unit.parameters) {
      const int64_t dim = options_.shard_dim ? options_.shard_dim(name, tensor.sizes()) : 0;
      list.push_back(
          {.name = name, .tensor = tensor, .policy = policy.on_dim(dim, name, tensor.sizes())});
      if (norms_.contains(module_of(name))) {
        list.back().policy.precision.param_dtype.reset();
      }
    }
    for (const UnitOutline& child : unit.children) {
      list_parameters(child, list);
    }
  }

  void distribute(const UnitOutline& root, const std::vector<NamedTensor>& buffers) {
    std::vector<ParameterOutline> parameters;
    // This throws for a bad option.
    group_.communicator().prepare(sharding_site(), [&] {
      list_parameters(root, parameters);
      if (options_.recompute && root.children.empty()) {
        refuse_recompute_without_units();
      }
    });
    const ModelOutline model{.group = group_,
                             .policy = root.policy(options_, ranks_),
                             .parameters = std::move(parameters),
                             .buffers = buffers};
    check_model(model);
    for (const auto& [name, buffer] : buffers) {
      if (buffer.is_meta()) {
        leave_meta_device(buffer, blank_like(buffer, at::kCPU));
      }
    }
    const auto take_over = [&](const ParameterOutline& outline, at::Tensor shard) {
      auto parameter = parameter_for(outline, std::move(shard));
      parameter->options().sharded_at = group_.communicator().agreements();
      parameter->options().may_be_unfilled |= built_ != nullptr;
      parameters_[outline.tensor.unsafeGetTensorImpl()] = std::move(parameter);
    };
    distribute_model(model,
                     {.first_value = std::identity(),
                      .take_over = take_over,
                      .ready_shard = [&](const auto& each) { return early_shard_of(each); }});
  }

  at::Tensor early_shard_of(const ParameterOutline& outline) {
    const std::optional<Shard> early =
        built_ != nullptr ? built_->take(outline.tensor) : std::nullopt;
    if (!early || outline.policy.dim == 0) {
      return early ? early->local() : at::Tensor();
    }
    const ShardSpec spec(early->shape(), outline.policy.mesh, outline.policy.dim);
    return spec.shard_of(early->whole()).clone(at::MemoryFormat::Contiguous);
  }

  std::shared_ptr<Unit> make_unit(const UnitOutline& outline) {
    if (outline.marker != nullptr && outline.marker->unit) {
      return outline.marker->unit;  // registered twice
    }
    const Policy policy = outline.policy(options_, ranks_);
    auto unit =
        std::make_shared<Unit>(Unit{.engine = Engine::of(group_),
                                    .name = outline.name,
                                    .is_replicated = policy.strategy == Strategy::kDdp,
                                    .recomputes = options_.recompute && outline.marker != nullptr,
                                    .shards_after_forward = policy.shards_after_forward,
                                    .precision = policy.precision});
    for (const auto& [name, tensor] : outline.parameters) {
      const auto& parameter = unit->parameters.emplace_back(parameter_of(tensor));
      if (named_.insert(parameter.get()).second) {
        parameter->rename(name, unit->name);
      }
    }
    unit->parameters = parameters_of({unit});  // a tied one once
    for (const at::Tensor& weight : outline.renormed) {
      parameter_of(weight)->options().is_renormed = true;
    }
    for (const UnitOutline& child : outline.children) {
      unit->children.push_back(make_unit(child));
    }
    if (outline.marker != nullptr) {
      outline.marker->unit = unit;
    }
    return unit;
  }

  [[nodiscard]] const std::shared_ptr<Parameter>& parameter_of(const at::Tensor& tensor) const {
    return parameters_.at(tensor.unsafeGetTensorImpl());
  }

  Group group_;
  ShardOptions options_;
  RankMesh ranks_;
  EarlyShards* built_;                     ///< null unless a builder has made the model
  std::unordered_set<std::string> norms_;  ///< the modules that have running statistics
  std::unordered_map<const c10::TensorImpl*, std::shared_ptr<Parameter>> parameters_;
  std::unordered_set<const Parameter*> named_;  ///< after the first unit that has them
};

}  // namespace

ShardedModule shard_module(const torch::nn::Module& module, const Group& group,
                           const ShardOptions& options, EarlyShards* built) {
  UnitOutline root{.name = short_name_of(module)};
  outline_into(root, module, "");
  return ModuleSharder(group, options, built).shard(module, root);
}

ShardedModule shard_module(const torch::jit::Module& module, const Group& group,
                           const ShardOptions& options, EarlyShards* built) {
  const UnitOutline root{.name = "ScriptModule", .parameters = listed(module.named_parameters())};
  return ModuleSharder(group, options, built).shard(module, root);
}

}  // namespace shardine::detail
