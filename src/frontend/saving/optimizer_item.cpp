#include "frontend/saving/optimizer_item.h"

#include "checkpoint/values.h"
#include "optim/rule_table.h"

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
  const optim::StateDict dict = optimizer.state_dict();
  for (const optim::StateDict::ParamGroup& group : dict.param_groups) {
    Json options = Json::object();
    for (const Field& field : rule_named(optimizer.name()).fields) {
      options[field.name] = option_value(field, group.options.at(field.name));
    }
    item.value["param_groups"].push_back({{"size", group.size}, {"options", options}});
  }
  for (size_t index = 0; index < dict.state.size(); ++index) {
    const Shard parameter = item.tensors[index];
    Json state = Json::object();
    for (const auto& [name, tensor] : dict.state[index]) {
      const bool is_cut = tensor.dim() > 0;
      state[name] = item.add(is_cut ? Shard(tensor.to_dense(), parameter.shape(), parameter.group(),
                                            parameter.replicas())
                                    : Shard(tensor));
    }
    item.value["state"].push_back(std::move(state));
  }
}

std::function<void()> prepare_optimizer(optim::Optimizer& optimizer, const Loaded& loaded) {
  // An option that was not saved, as torch's optimizers lack ours, stays as it is.
  optim::StateDict dict{.param_groups = optimizer.state_dict().param_groups, .state = {}};
  for (size_t group = 0; group < dict.param_groups.size(); ++group) {
    const Json& options = loaded.value["param_groups"][group]["options"];
    for (auto& [name, numbers] : dict.param_groups[group].options) {
      if (options.contains(name)) {
        numbers.clear();
        add_numbers(options[name], loaded, numbers);
      }
    }
  }
  for (const Json& saved : loaded.value["state"]) {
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
