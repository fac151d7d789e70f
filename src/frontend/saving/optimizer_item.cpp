#include "frontend/saving/optimizer_item.h"

#include "checkpoint/format/values.h"
#include "optim/state.h"

#include <cmath>

namespace shardine::detail {
namespace {

Json option_value(const Field& field, const std::vector<double>& numbers) {
  if (field.kind == Field::Kind::kPair) {
    return {{"$tuple", {number_value(numbers[0]), number_value(numbers[1])}}};
  }
  if (field.is_optional() && std::isnan(numbers[0])) {
    return nullptr;
  }
  return field.is_flag() ? Json(numbers[0] != 0) : number_value(numbers[0]);
}

void add_numbers(const Json& value, const Loaded& loaded, std::vector<double>& numbers) {
  if (untagged(value).is_array()) {
    for (const Json& member : untagged(value)) {
      add_numbers(member, loaded, numbers);
    }
  } else if (value.is_null()) {
    numbers.push_back(std::numeric_limits<double>::quiet_NaN());
  } else if (value.is_boolean()) {
    numbers.push_back(value.get<bool>() ? 1 : 0);
  } else {
    numbers.push_back(tensor_in(value) != nullptr ? loaded.tensor(value).item<double>()
                                                  : number_in(value));
  }
}

}  // namespace

void describe_optimizer(const optim::Optimizer& optimizer, Item& item) {
  item.kind = kinds::kOptimizer;
  item.type = optimizer.name();
  item.tensors = optimizer.parameters();
  item.optimizer.scalar_names = scalar_state_names();
  const optim::StateDict dict = optimizer.state_dict();
  for (const optim::StateDict::ParamGroup& group : dict.param_groups) {
    Json options = Json::object();
    for (const Field& field : rule_named(optimizer.name()).fields) {
      options[field.name] = option_value(field, group.options.at(field.name));
    }
    item.optimizer.group_sizes.push_back(static_cast<int64_t>(group.size));
    item.optimizer.options.push_back(std::move(options));
  }
  for (size_t index = 0; index < dict.state.size(); ++index) {
    const Shard parameter = item.tensors[index];
    Json state = Json::object();
    for (const auto& [name, tensor] : dict.state[index]) {
      const bool is_sharded = tensor.dim() > 0;
      state[name] =
          item.add(is_sharded ? Shard(tensor.to_dense(), parameter.spec(), parameter.group())
                              : Shard(tensor));
    }
    item.optimizer.states.push_back(std::move(state));
  }
}

std::function<void()> prepare_optimizer(optim::Optimizer& optimizer, const Loaded& loaded) {
  if (!loaded.optimizer.local_names.empty()) {
    throw Fault("its state is in a tensor subclass, which only Python can load");
  }
  // An option that was not saved, as torch's optimizers lack ours, stays as it is.
  optim::StateDict dict{.param_groups = optimizer.state_dict().param_groups, .state = {}};
  for (size_t group = 0; group < dict.param_groups.size(); ++group) {
    const Json& options = loaded.optimizer.options[group];
    for (auto& [name, numbers] : dict.param_groups[group].options) {
      if (options.contains(name)) {
        numbers.clear();
        add_numbers(options[name], loaded, numbers);
      }
    }
  }
  for (const Json& saved : loaded.optimizer.states) {
    auto& state = dict.state.emplace_back();
    for (const auto& entry : saved.items()) {
      if (tensor_in(entry.value()) != nullptr) {
        state[entry.key()] = loaded.tensor(entry.value());
      }
    }
  }
  return StateAccess::prepare(optimizer, dict);
}

}  // namespace shardine::detail
