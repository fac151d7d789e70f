#include "checkpoint/optimizer_codec.h"

#include "checkpoint/format/values.h"
#include "comm/exchanges.h"
#include "sharding/shard_spec.h"

#include <c10/util/ArrayRef.h>

#include <algorithm>

namespace shardine::detail {
namespace {

/// Optimizer state that holds one rank's rows in a form of its own, such as quantized blocks.
constexpr const char* kLocalTag = "$local";

std::vector<size_t> group_of_each(const std::vector<int64_t>& sizes) {
  std::vector<size_t> groups;
  for (size_t group = 0; group < sizes.size(); ++group) {
    groups.insert(groups.end(), sizes[group], group);
  }
  return groups;
}

Json own_rows_of(const Shard& parameter) {
  const Box box = parameter.spec().box();
  Json bounds = {box.rows().begin, box.rows().begin + box.rows().size};
  for (size_t dim = 1; !parameter.spec().is_by_rows() && dim < box.sizes.size(); ++dim) {
    bounds.insert(bounds.end(), {box.offsets[dim], box.offsets[dim] + box.sizes[dim]});
  }
  return bounds;
}

/// The options of each stored group. Throws a `Fault` unless the groups have these sizes.
Json decode_options(const Json& stored, const std::vector<int64_t>& sizes) {
  Json options = Json::array();
  std::vector<int64_t> saved_sizes;
  for (const Json& group : array_at(stored, "param_groups")) {
    options.push_back(object_at(group, "options"));
    saved_sizes.push_back(count_at(group, "size"));
  }
  if (saved_sizes != sizes) {
    throw Fault("its parameter groups have sizes ", c10::IntArrayRef(saved_sizes),
                ", and those of the optimizer here ", c10::IntArrayRef(sizes));
  }
  return options;
}

/// A parameter as the checkpoint lists it.
struct SavedParameter {
  std::string name;  ///< under which its state is stored
  TensorType type;
};

/// The saved parameter for each one of `present`.
std::vector<SavedParameter> match_parameters(const Item& present, const Json& parameters,
                                             const KeysByIdentity& keys) {
  const std::vector<size_t> groups = group_of_each(present.optimizer.group_sizes);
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

  std::vector<SavedParameter> matches;
  for (size_t index = 0; index < groups.size(); ++index) {
    const TensorType type = full_type(present.tensors.at(index));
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
    matches.push_back({names[position], saved});
  }
  return matches;
}

/// Takes the tags off a parameter's local state, and returns its names. Throws a `Fault` if it is
/// for other rows than this rank's.
std::set<std::string> unwrap_local_state(Json& state, const Shard& parameter, size_t index) {
  std::set<std::string> names;
  for (const auto& member : state.items()) {
    Json& value = member.value();
    if (value.size() != 1 || !value.contains(kLocalTag)) {
      continue;
    }
    if (const Json& rows = array_at(value.front(), "rows"); rows != own_rows_of(parameter)) {
      throw Fault(
          "its state is in a tensor subclass, which cannot be resharded. That of parameter ", index,
          " is for the rows ", json_text(rows).substr(0, 50), ", and this rank has ",
          json_text(own_rows_of(parameter)),
          ". Load at the world size and strategy that saved it, or leave the optimizer out");
    }
    value = Json(object_at(value.front(), "value"));
    names.insert(member.key());
  }
  return names;
}

}  // namespace

Item with_local_state(Item item) {
  Json& states = item.optimizer.states;
  for (size_t index = 0; index < states.size(); ++index) {
    const Shard parameter = item.tensors.at(index);
    for (const auto& member : states[index].items()) {
      if (const Json* tensor = tensor_in(member.value())) {
        const Shard shard = item.tensors.at(tensor->get<size_t>());
        if (is_distributed(shard) && !shard.shape().empty() && shard.shape() == parameter.shape() &&
            shard.replicas() == parameter.replicas()) {
          member.value() = item.add(shard.local());
          item.optimizer.local_names[index].insert(member.key());
        }
      }
    }
  }
  return item;
}

Json encode_optimizer(const Item& item, const KeysByIdentity& keys) {
  const OptimizerState& optimizer = item.optimizer;
  Json states = optimizer.states;
  for (const auto& [index, names] : optimizer.local_names) {
    for (const std::string& name : names) {
      Json& value = states.at(index).at(name);
      value = {{kLocalTag, {{"rows", own_rows_of(item.tensors.at(index))}, {"value", value}}}};
    }
  }

  Json stored = {
      {"param_groups", Json::array()}, {"parameters", Json::array()}, {"state", Json::object()}};
  for (size_t group = 0; group < optimizer.group_sizes.size(); ++group) {
    stored["param_groups"].push_back(
        {{"size", optimizer.group_sizes[group]}, {"options", optimizer.options.at(group)}});
  }
  for (size_t index = 0; index < states.size(); ++index) {
    const Shard& shard = item.tensors.at(index);
    const auto key = keys.find(identity_of(shard));
    Json parameter = full_type(shard).json();
    if (key != keys.end()) {
      parameter["key"] = key->second;
    }
    if (!states[index].empty()) {
      stored["state"][key != keys.end() ? key->second : c10::str("#", index)] =
          std::move(states[index]);
    }
    stored["parameters"].push_back(std::move(parameter));
  }
  return stored;
}

OptimizerState decode_optimizer(const Item& present, const Json& stored, const Manifest& manifest,
                                const KeysByIdentity& keys, WantTensor want) {
  OptimizerState loaded{.group_sizes = present.optimizer.group_sizes};
  loaded.options = decode_options(stored, loaded.group_sizes);
  const std::vector<SavedParameter> saved =
      match_parameters(present, array_at(stored, "parameters"), keys);
  const Json& states = object_at(stored, "state");
  for (size_t index = 0; index < saved.size(); ++index) {
    const Shard& parameter = present.tensors[index];
    const std::string& name = saved[index].name;
    Json state = states.contains(name) ? object_at(states, name.c_str()) : Json::object();
    each_tensor_in(state, "", [&](Json& key, const std::string& path) {
      const bool is_number = parameter.shape().empty() && !path.empty() &&
                             present.optimizer.scalar_names.contains(path.substr(1));
      const bool is_inner =
          path.find(kLocalTag) != std::string::npos || path.find(kSubclassTag) != std::string::npos;
      const bool is_replicated =
          !path.empty() && present.optimizer.replicated_names.contains(path.substr(1));
      const bool is_sharded_like_parameter =
          !is_number && !is_replicated && !is_inner &&
          manifest.tensors.at(key.get<std::string>()).type.shape == parameter.shape();
      want(key, is_sharded_like_parameter ? std::optional(index) : std::nullopt);
    });
    if (auto names = unwrap_local_state(state, parameter, index); !names.empty()) {
      loaded.local_names[index] = std::move(names);
    }
    loaded.states.push_back(std::move(state));
    loaded.has_saved_dtype.push_back(saved[index].type.dtype == parameter.local().scalar_type());
  }
  each_tensor_in(loaded.options, "",
                 [&](Json& key, const std::string&) { want(key, std::nullopt); });
  return loaded;
}

}  // namespace shardine::detail
