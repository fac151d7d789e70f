#include <shardine/sharded.h>

#include "device/streams.h"
#include "engine/engine.h"
#include "frontend/describe.h"
#include "frontend/distribute.h"
#include "frontend/shard_module.h"
#include "sharding/random_fills.h"

namespace shardine {

std::shared_ptr<detail::EarlyShards> detail::build_in_shards(const Group& group,
                                                             const ShardOptions& options,
                                                             c10::function_ref<void()> build) {
  return std::make_shared<EarlyShards>(group, options, build);
}

struct ShardedModel::State : detail::ShardedModule {};

ShardedModel::ShardedModel(torch::nn::Module& module, const Group& group,
                           const ShardOptions& options, detail::EarlyShards* built)
    : state_(std::make_shared<State>(State{detail::shard_module(module, group, options, built)})) {}

ShardedModel::ShardedModel(torch::jit::Module& module, const Group& group,
                           const ShardOptions& options, detail::EarlyShards* built)
    : state_(std::make_shared<State>(State{detail::shard_module(module, group, options, built)})) {}

const std::shared_ptr<detail::Unit>& ShardedModel::root() const { return state_->root; }

const Group& ShardedModel::group() const { return state_->group; }

std::string ShardedModel::describe() const { return detail::describe_units(root()); }

std::vector<std::pair<std::string, Shard>> ShardedModel::named_parameters() const {
  return state_->shards;
}

std::vector<std::pair<std::string, Shard>> ShardedModel::state_dict() const {
  root()->check_module();
  root()->engine->check_edits();
  auto state = state_->shards;
  state.insert(state.end(), state_->ties.begin(), state_->ties.end());
  for (const auto& [name, buffer] : state_->buffers) {
    state.emplace_back(name, buffer);
  }
  return state;
}

void ShardedModel::full_tensors(
    const std::function<void(const std::string&, const at::Tensor&)>& visit) const {
  reshard();
  const c10::NoGradGuard no_grad;
  for (const auto& [name, shard] : state_dict()) {
    const bool is_buffer = shard.group().size() < group().size();
    visit(name, is_buffer ? group().broadcast(shard.local(), 0) : shard.whole());
  }
}

std::vector<std::pair<std::string, at::Tensor>> ShardedModel::full_state_dict() const {
  std::vector<std::pair<std::string, at::Tensor>> state;
  full_tensors([&](const std::string& name, const at::Tensor& full) {
    if (group().rank() == 0) {
      state.emplace_back(name, full.cpu());
    }
  });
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
    parameter->options().syncs_gradient = on;
  }
}

void ShardedModel::unshard() const {
  root()->engine->unshard(root(), detail::tree_of(root()), [](bool /*is_local*/) {});
}

void ShardedModel::reshard() const { root()->engine->reshard(detail::tree_of(root())); }

void ShardedModel::to(at::ScalarType dtype) const {
  if (!at::isFloatingType(dtype)) {
    throw std::invalid_argument(
        detail::error_text("to", "expected a floating-point dtype, got ", dtype, "."));
  }
  reshard();
  root()->engine->await_streams();
  const c10::NoGradGuard no_grad;
  const auto cast = [&](const at::Tensor& tensor) {
    if (tensor.defined() && tensor.is_floating_point() && tensor.scalar_type() != dtype) {
      detail::replace_data(tensor, tensor.to(dtype));
    }
  };
  detail::with_reduced_gradients(detail::parameters_of(detail::tree_of(root())), [&] {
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
  root()->engine->await_streams();
  if (!state_->is_offloaded) {
    detail::with_reduced_gradients(detail::parameters_of(detail::tree_of(root())), [&] {
      for (const auto& [name, shard] : state_->shards) {
        detail::move_in_place(shard.local(), device);
        detail::move_in_place(shard.local().grad(), device);
      }
    });
    for (const auto& [name, buffer] : state_->buffers) {
      detail::move_in_place(buffer, device);
    }
  }
  std::ranges::for_each(detail::parameters_of(detail::tree_of(root())),
                        &detail::Parameter::free_device_memory);
}

}  // namespace shardine
