#include "frontend/saving/optimizer_item.h"

#include "checkpoint/format/values.h"
#include "optim/state.h"
#include "optim/state_spec.h"

#include <cmath>

namespace shardine::detail {
namespace {

Json option_value(const Field& field, const std::vector<double>& numbers) {
  Json members = Json::array();
  for (size_t index = 0; index < numbers.size(); ++index) {
    const bool is_absent = field.may_lack(index) && std::isnan(numbers[index]);
    members.push_back(is_absent ? Json() : number_value(numbers[index]));
  }
  if (numbers.size() > 1 || members[0].is_null()) {
    return numbers.size() > 1 ? Json{{"$tuple", members}} : Json();
  }
  const auto whole = static_cast<int64_t>(numbers[0]);
  switch (field.kind) {
    case Field::Kind::kCount:
      return whole;
    case Field::Kind::kOptionalChoice:
      return field.bound.choices[whole];
    case Field::Kind::kOptionalDtype:
      return {{"$dtype", c10::getDtypeNames(static_cast<at::ScalarType>(whole)).first}};
    default:
      return field.is_flag() ? Json(numbers[0] != 0) : members[0];
  }
}

Shard saved_as(const std::string& name, const at::Tensor& state, const Shard& parameter) {
  if (state.dim() == 0 || factor_state_names().contains(name)) {
    return state;
  }
  return {state.to_dense(),
          name.ends_with(kScalesSuffix) ? spec_of_scales(parameter.spec()) : parameter.spec(),
          parameter.group()};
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

void describe_optimizer(const optim::Optimizer& optimizer, Item& item, bool is_load) {
  item.kind = kinds::kOptimizer;
  item.type = optimizer.name();
  item.tensors = optimizer.parameters();
  item.optimizer.scalar_names = scalar_state_names();
  item.optimizer.replicated_names = factor_state_names();
  const optim::StateDict dict =
      is_load ? StateAccess::state_to_replace(optimizer) : optimizer.state_dict();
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
      state[name] = item.add(saved_as(name, tensor, parameter));
    }
    item.optimizer.states.push_back(std::move(state));
  }
}

std::function<void()> prepare_optimizer(optim::Optimizer& optimizer, const Loaded& loaded) {
  if (!loaded.optimizer.local_names.empty()) {
    throw Fault("its state is in a tensor subclass, which only Python can load");
  }
  // An option that was not saved, as torch's optimizers lack ours, stays as it is.
  optim::StateDict dict{.param_groups = StateAccess::state_to_replace(optimizer).param_groups,
                        .state = {}};
  for (size_t group = 0; group < dict.param_groups.size(); ++group) {
    const Json& options = loaded.optimizer.options[group];
    for (const Field& field : rule_named(optimizer.name()).fields) {
      // The dtype of the state is the program's choice.
      if (options.contains(field.name) && field.kind != Field::Kind::kOptionalDtype) {
        const Json& value = options[field.name];
        std::vector<double>& numbers = dict.param_groups[group].options[field.name];
        numbers.clear();
        field.bound.choices != nullptr&& value.is_string()
            ? numbers.push_back(field.choice_named(value.get<std::string>()))
            : add_numbers(value, loaded, numbers);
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
