#include "checkpoint/optimizer_form.h"

#include "checkpoint/values.h"
#include "comm/collectives.h"
#include "sharding/shard_spec.h"

#include <c10/util/ArrayRef.h>

#include <algorithm>

namespace shardine::detail {
namespace {

std::vector<int64_t> group_sizes(const Json& optimizer) {
  std::vector<int64_t> sizes;
  for (const Json& group : array_at(optimizer, "param_groups")) {
    object_at(group, "options");
    sizes.push_back(count_at(group, "size"));
  }
  return sizes;
}

std::vector<size_t> group_of_each(const std::vector<int64_t>& sizes) {
  std::vector<size_t> groups;
  for (size_t group = 0; group < sizes.size(); ++group) {
    groups.insert(groups.end(), sizes[group], group);
  }
  return groups;
}

bool is_local_state(const Json& value) { return value.size() == 1 && value.contains(kLocalTag); }

Json own_rows_of(const Shard& parameter) {
  const Range rows = spec_of(parameter).rows(parameter.group().rank());
  return {rows.begin, rows.begin + rows.size};
}

}  // namespace

bool has_local_state(const Item& item) {
  return item.kind == kinds::kOptimizer &&
         std::ranges::any_of(item.value["state"], [](const Json& state) {
           return std::ranges::any_of(state, is_local_state);
         });
}

Item with_local_state(Item item) {
  Json& states = item.value["state"];
  for (size_t index = 0; index < states.size(); ++index) {
    const Shard parameter = item.tensors.at(index);
    for (Json& value : states[index]) {
      if (const Json* tensor = tensor_in(value)) {
        const Shard shard = item.tensors.at(tensor->get<size_t>());
        if (is_spread(shard) && !shard.shape().empty() && shard.shape() == parameter.shape() &&
            shard.replicas() == parameter.replicas()) {
          value = {{kLocalTag, {{"value", item.add(shard.local())}}}};
        }
      }
      if (is_local_state(value)) {
        value.front()["rows"] = own_rows_of(parameter);
      }
    }
  }
  return item;
}

void check_local_state(const Json& state, const Shard& parameter, size_t index) {
  for (const Json& value : state) {
    if (is_local_state(value) && array_at(value.front(), "rows") != own_rows_of(parameter)) {
      throw Fault(
          "its state is in a tensor subclass, which cannot be resharded. That of parameter ", index,
          " is for the rows ", json_text(value.front()["rows"]).substr(0, 50),
          ", and this rank has ", json_text(own_rows_of(parameter)),
          ". Load at the world size and strategy that saved it, or leave the optimizer out");
    }
  }
}

Json stored_optimizer(const Item& item, const KeysByIdentity& keys) {
  Json stored = {{"param_groups", item.value["param_groups"]},
                 {"parameters", Json::array()},
                 {"state", Json::object()}};
  const Json& states = item.value["state"];
  for (size_t index = 0; index < states.size(); ++index) {
    const Shard& shard = item.tensors.at(index);
    const auto key = keys.find(identity_of(shard));
    Json parameter = whole_type(shard).json();
    if (key != keys.end()) {
      parameter["key"] = key->second;
    }
    if (!states[index].empty()) {
      stored["state"][key != keys.end() ? key->second : c10::str("#", index)] = states[index];
    }
    stored["parameters"].push_back(std::move(parameter));
  }
  return stored;
}

Json optimizer_for(const Item& present, const Json& stored, const KeysByIdentity& keys) {
  const std::vector<int64_t> sizes = group_sizes(present.value);
  if (const std::vector<int64_t> saved_sizes = group_sizes(stored); saved_sizes != sizes) {
    throw Fault("its parameter groups have sizes ", c10::IntArrayRef(saved_sizes),
                ", and those of the optimizer here ", c10::IntArrayRef(sizes));
  }
  const std::vector<size_t> groups = group_of_each(sizes);
  const Json& parameters = array_at(stored, "parameters");
  if (parameters.size() != groups.size()) {
    throw Fault("its groups do not add up to its parameters");
  }
  std::vector<std::string> names;
  std::map<std::string, size_t> positions;
  for (const Json& parameter : parameters) {
    names.push_back(parameter.contains("key") ? string_at(parameter, "key")
                                              : c10::str("#", names.size()));
    positions.emplace(names.back(), names.size() - 1);
  }

  Json value = {{"param_groups", stored["param_groups"]},
                {"state", Json::array()},
                {"dtypes_match", Json::array()}};
  const Json& states = object_at(stored, "state");
  for (size_t index = 0; index < groups.size(); ++index) {
    const TensorType type = whole_type(present.tensors.at(index));
    size_t position = index;
    if (const auto key = keys.find(identity_of(present.tensors[index])); key != keys.end()) {
      const auto found = positions.find(key->second);
      if (found != positions.end() ? groups[found->second] != groups[index]
                                   : parameters[index].contains("key")) {
        throw Fault("its group ", groups[index], " does not have the parameter ",
                    in_quotes(key->second), ", as that of the optimizer here does");
      }
      position = found != positions.end() ? found->second : index;
    }
    const TensorType saved = TensorType::from(parameters[position]);
    if (saved.shape != type.shape) {
      throw Fault("its parameter ", in_quotes(names[position]), " is ", saved.text(),
                  ", and that of the optimizer here ", type.text());
    }
    value["state"].push_back(states.contains(names[position])
                                 ? object_at(states, names[position].c_str())
                                 : Json::object());
    value["dtypes_match"].push_back(saved.dtype == type.dtype);
  }
  return value;
}

}  // namespace shardine::detail
