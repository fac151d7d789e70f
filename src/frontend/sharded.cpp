#include <shardine/sharded.h>

#include "compat/storage.h"
#include "device/memory.h"
#include "engine/adoption.h"
#include "engine/engine.h"
#include "engine/parameter/unfilled.h"
#include "frontend/describe.h"
#include "frontend/distribute.h"
#include "frontend/module_buffers.h"
#include "frontend/tensor_binding.h"
#include "sharding/random_fills.h"

#include <ATen/ops/empty_strided.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/nn/modules/embedding.h>

#include <unordered_map>
#include <unordered_set>

namespace shardine {
namespace detail {
namespace {

/// The units of a module, before anything is changed.
struct Outline {
  std::string name;
  UnitModule* marker = nullptr;
  std::vector<NamedTensor> parameters = {};
  /// Those of embeddings with `max_norm`.
  std::vector<at::Tensor> renormed = {};
  std::vector<Outline> children = {};
  std::optional<Policy> policy = {};
};

template <typename Embedding>
void note_renormed(Outline& unit, const torch::nn::Module& module) {
  const auto* marker = dynamic_cast<const UnitModule*>(&module);
  const auto* embedding =
      dynamic_cast<const Embedding*>(marker != nullptr ? &marker->inner() : &module);
  if (embedding != nullptr && embedding->options.max_norm()) {
    unit.renormed.push_back(embedding->weight);
  }
}

void outline_into(Outline& unit, const torch::nn::Module& module, const std::string& prefix) {
  for (const auto& item : module.named_parameters(/*recurse=*/false)) {
    unit.parameters.push_back({prefix + item.key(), item.value()});
  }
  note_renormed<torch::nn::EmbeddingImpl>(unit, module);
  note_renormed<torch::nn::EmbeddingBagImpl>(unit, module);
  for (const auto& child : module.named_children()) {
    const std::string name = prefix + child.key();
    auto* marker = dynamic_cast<UnitModule*>(child.value().get());
    Outline& owner = marker != nullptr
                         ? unit.children.emplace_back(Outline{.name = name, .marker = marker})
                         : unit;
    outline_into(owner, *child.value(), name + ".");
  }
}

std::vector<NamedTensor> listed(const torch::OrderedDict<std::string, at::Tensor>& tensors) {
  std::vector<NamedTensor> list;
  for (const auto& item : tensors) {
    list.push_back({item.key(), item.value()});
  }
  return list;
}

template <typename Slots>
std::vector<NamedTensor> listed_slots(const Slots& slots) {
  std::vector<NamedTensor> list;
  for (const auto& slot : slots) {
    list.push_back({slot.name, slot.value});
  }
  return list;
}

void check_new_to_sharding(const NamedTensor& parameter, const Policy& policy) {
  const auto& [name, tensor] = parameter;
  check_shardable(name, tensor);
  check_device(name, tensor, policy);
  if (!tensor.is_leaf()) {
    throw std::invalid_argument(
        error_text("shard", "'", name, "' is the result of an operation. Register a leaf tensor."));
  }
  if (is_locked(tensor)) {
    throw std::invalid_argument(
        error_text("shard", "'", name, "' is sharded already. Shard a module once."));
  }
}

using PolicyByTensor = std::unordered_map<const c10::TensorImpl*, const Policy*>;

/// Gives each unit its policy, checks its parameters, and returns the options of all as text.
std::string check_outline(Outline& unit, const ShardOptions& options, const RankMesh& ranks,
                          PolicyByTensor& seen) {
  ShardOptions own = options;
  if (unit.marker != nullptr) {
    own.mp_policy = unit.marker->mp_policy.value_or(options.mp_policy);
  }
  const Policy& policy = unit.policy.emplace(own, ranks);
  for (const NamedTensor& parameter : unit.parameters) {
    check_new_to_sharding(parameter, policy);
    check_tie(parameter.name,
              *seen.emplace(parameter.tensor.unsafeGetTensorImpl(), &policy).first->second, policy);
  }
  std::string text = policy.text();
  for (Outline& child : unit.children) {
    if (const std::string theirs = check_outline(child, options, ranks, seen);
        theirs != policy.text()) {
      text += "a policy for unit '" + child.name + "'\n" + theirs;
    }
  }
  return text;
}

/// Memory for what was on the meta device.
at::Tensor blank_like(const at::Tensor& meta, at::Device device) {
  at::Tensor blank = at::empty_strided(meta.sizes(), meta.strides(), meta.options().device(device));
  mark_unfilled(blank);
  return blank;
}

std::shared_ptr<Parameter> shard_parameter(const NamedTensor& named, const Group& group,
                                           const Policy& policy) {
  const auto& [name, whole] = named;
  at::Tensor rows = scatter_rows(group, policy, whole);
  const bool has_values = !rows.is_meta();
  rows = has_values ? rows : blank_like(rows, policy.home());
  rows.set_requires_grad(whole.requires_grad());
  OldViews old_views(whole, rows);
  if (whole.is_meta()) {  // this memory is replaced before it is touched
    leave_meta_device(whole,
                      at::empty_strided(whole.sizes(), whole.strides(), whole.scalar_type()));
  }
  auto parameter = std::make_shared<Parameter>(name, whole.sizes(), policy, whole,
                                               std::make_unique<TensorBinding>(name, rows, whole));
  parameter->may_be_unfilled = !has_values;
  parameter->old_views = std::move(old_views);
  draw_as_full_tensor(rows, parameter->spec());
  return parameter;
}

void move_in_place(const at::Tensor& tensor, at::Device device) {
  if (tensor.defined() && tensor.device() != device) {
    const c10::NoGradGuard no_grad;
    replace_data(tensor, tensor.to(device));
  }
}

}  // namespace
}  // namespace detail

struct ShardedModel::State {
  State(detail::Outline outline, const std::vector<detail::NamedTensor>& named,
        std::vector<detail::NamedTensor> named_buffers, Group world, const ShardOptions& options)
      : group(std::move(world)),
        buffers(std::move(named_buffers)),
        is_offloaded(options.offload_policy) {
    std::string settings;
    group.communicator().prepare(detail::sharding_site(), [&] {
      detail::PolicyByTensor seen;
      settings = detail::check_outline(outline, options, {group, group.size()}, seen);
      detail::check_distinct_memory(named);
    });
    std::vector<detail::NamedTensor> all = named;
    all.insert(all.end(), buffers.begin(), buffers.end());
    detail::check_same_model(group, settings, all);
    for (const auto& [name, buffer] : buffers) {
      if (buffer.is_meta()) {
        detail::leave_meta_device(buffer, detail::blank_like(buffer, at::kCPU));
      }
    }
    detail::broadcast_buffers(group, buffers);
    for (const auto& [name, buffer] : buffers) {
      detail::move_in_place(buffer, detail::resolve_device(options.device));
    }

    Built built;
    root = build(outline, built);
    root->shards_after_forward = 1;
    std::unordered_set<const detail::Parameter*> seen;
    for (const auto& [name, whole] : named) {
      const auto& parameter = built.at(whole.unsafeGetTensorImpl());
      (seen.insert(parameter.get()).second ? shards : ties)
          .emplace_back(name, Shard(parameter->shard(), parameter->spec(), group));
    }
  }

  using Built = std::unordered_map<const c10::TensorImpl*, std::shared_ptr<detail::Parameter>>;

  std::shared_ptr<detail::Unit> build(const detail::Outline& outline, Built& built) const {
    const detail::Policy& policy = outline.policy.value();  // NOLINT(*-optional-access)
    if (outline.marker != nullptr && outline.marker->unit) {
      return outline.marker->unit;  // registered twice
    }
    auto unit = std::make_shared<detail::Unit>(
        detail::Unit{.engine = detail::Engine::of(group),
                     .name = outline.name,
                     .shards_after_forward = policy.shards_after_forward,
                     .precision = policy.precision});
    // One at a time, so that no more than one weight exists twice.
    for (const auto& [name, whole] : outline.parameters) {
      auto& parameter = built[whole.unsafeGetTensorImpl()];
      if (!parameter) {
        parameter = detail::shard_parameter({name, whole}, group, policy);
        parameter->rename(name, unit->name);
      }
      unit->parameters.push_back(parameter);
    }
    unit->parameters = detail::parameters_of({unit});  // a tied one once
    for (const at::Tensor& weight : outline.renormed) {
      built.at(weight.unsafeGetTensorImpl())->is_renormed = true;
    }
    for (const detail::Outline& child : outline.children) {
      unit->children.push_back(build(child, built));
    }
    if (outline.marker != nullptr) {
      outline.marker->unit = unit;
    }
    return unit;
  }

  Group group;
  std::vector<detail::NamedTensor> buffers;
  bool is_offloaded;
  std::shared_ptr<detail::Unit> root;
  std::vector<std::pair<std::string, Shard>> shards;
  std::vector<std::pair<std::string, Shard>> ties;  ///< the later names of a parameter
};

ShardedModel::ShardedModel(torch::nn::Module& module, const Group& group,
                           const ShardOptions& options) {
  // "torch::nn::SequentialImpl" is known to its users as "Sequential".
  std::string name = module.name().substr(0, module.name().find('<'));
  name.erase(0, name.rfind(':') + 1);
  if (name.ends_with("Impl")) {
    name.erase(name.rfind("Impl"));
  }
  detail::Outline outline{.name = name};
  detail::outline_into(outline, module, "");
  auto buffers = detail::buffer_lister(module);
  state_ = std::make_shared<State>(outline, detail::listed(module.named_parameters()),
                                   detail::listed(module.named_buffers()), group, options);
  root()->buffers = std::move(buffers);
}

ShardedModel::ShardedModel(torch::jit::Module& module, const Group& group,
                           const ShardOptions& options) {
  const detail::Outline outline{.name = "ScriptModule",
                                .parameters = detail::listed_slots(module.named_parameters())};
  auto buffers = detail::buffer_lister(module);
  state_ = std::make_shared<State>(outline, outline.parameters,
                                   detail::listed_slots(module.named_buffers()), group, options);
  root()->buffers = std::move(buffers);
}

const std::shared_ptr<detail::Unit>& ShardedModel::root() const { return state_->root; }

const Group& ShardedModel::group() const { return state_->group; }

std::string ShardedModel::describe() const { return detail::describe_units(root()); }

std::vector<std::pair<std::string, Shard>> ShardedModel::named_parameters() const {
  return state_->shards;
}

std::vector<std::pair<std::string, Shard>> ShardedModel::state_dict() const {
  auto state = state_->shards;
  state.insert(state.end(), state_->ties.begin(), state_->ties.end());
  for (const auto& [name, buffer] : state_->buffers) {
    state.emplace_back(name, buffer);
  }
  return state;
}

std::vector<Shard> ShardedModel::parameters() const {
  std::vector<Shard> shards;
  shards.reserve(state_->shards.size());
  for (const auto& [name, shard] : state_->shards) {
    shards.push_back(shard);
  }
  return shards;
}

void ShardedModel::set_requires_gradient_sync(bool on) const {
  for (const auto& parameter : detail::parameters_of(detail::tree_of(root()))) {
    parameter->syncs_gradient = on;
  }
}

void ShardedModel::unshard() const {
  root()->engine->unshard(root(), detail::tree_of(root()), [] { return detail::Buffers(); });
}

void ShardedModel::reshard() const { root()->engine->reshard(detail::tree_of(root())); }

void ShardedModel::to(at::ScalarType dtype) const {
  if (!at::isFloatingType(dtype)) {
    throw std::invalid_argument(
        detail::error_text("to", "expected a floating-point dtype, got ", dtype, "."));
  }
  reshard();
  const c10::NoGradGuard no_grad;
  const auto cast = [&](const at::Tensor& tensor) {
    if (tensor.defined() && tensor.is_floating_point() && tensor.scalar_type() != dtype) {
      detail::replace_data(tensor, tensor.to(dtype));
    }
  };
  detail::Engine::with_reduced_gradients(detail::parameters_of(detail::tree_of(root())), [&] {
    for (const auto& [name, shard] : state_->shards) {
      cast(shard.local());
      cast(shard.local().grad());
    }
  });
  for (const auto& [name, buffer] : state_->buffers) {
    cast(buffer);
  }
}

void ShardedModel::to(at::Device device) const {
  device = detail::resolve_device(device);
  reshard();
  if (!state_->is_offloaded) {
    detail::Engine::with_reduced_gradients(detail::parameters_of(detail::tree_of(root())), [&] {
      for (const auto& [name, shard] : state_->shards) {
        detail::move_in_place(shard.local(), device);
        detail::move_in_place(shard.local().grad(), device);
      }
    });
    for (const auto& [name, buffer] : state_->buffers) {
      detail::move_in_place(buffer, device);
    }
  }
  detail::Engine::free_memory(detail::parameters_of(detail::tree_of(root())));
}

}  // namespace shardine
