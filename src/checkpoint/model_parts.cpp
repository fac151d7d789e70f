#include "checkpoint/model_parts.h"

#include "comm/exchanges.h"

#include <algorithm>

namespace shardine::detail {
namespace {

using NamesByItem = std::map<std::string, std::vector<std::string>>;

/// `own` first, and then each rank's.
std::vector<const Json*> all_values(const Json& own, const StoredItem& stored) {
  std::vector<const Json*> values{&own, &stored.value};
  for (const auto& [rank, value] : stored.rank_values) {
    values.push_back(&value);
  }
  return values;
}

std::set<std::string> keys_of_parameters(const Json& optimizer) {
  std::set<std::string> keys;
  for (const Json& parameter : array_at(optimizer, "parameters")) {
    if (parameter.contains("key")) {
      keys.insert(string_at(parameter, "key"));
    }
  }
  return keys;
}

/// A parameter group, as it is put together from several ranks' values.
struct JoinedGroup {
  Json options;
  Json parameters = Json::array();
};

void join(JoinedGroup& group, size_t index, const Json& options, const Json& parameter) {
  if (!group.parameters.empty() && group.options != options) {
    throw Fault("pipeline stages saved its group ", index, " with different options, and ",
                "one optimizer here has parameters of both. Load it on the stages that saved ",
                "it, or leave the optimizer out");
  }
  group.options = options;
  group.parameters.push_back(parameter);
}

}  // namespace

NamesElsewhere names_elsewhere(const Stages& stages, const std::vector<Item>& items) {
  NamesByItem own;
  for (const Item& item : items) {
    for (auto each = item.value.begin(); item.kind == kinds::kModel && each != item.value.end();
         ++each) {
      own[item.name].push_back(each.key());
    }
  }
  NamesElsewhere elsewhere;
  const std::vector<uint64_t> hashes = stages.share([&] { return hash_of(serialize(own)); });
  if (std::ranges::count(hashes, hashes[0]) == stages.size()) {
    return elsewhere;
  }
  const bool speaks =
      std::ranges::find(hashes, hashes[stages.rank()]) - hashes.begin() == stages.rank();
  for (const NamesByItem& theirs : stages.share([&] { return speaks ? own : NamesByItem(); })) {
    for (const auto& [item, names] : theirs) {
      const std::set<std::string> here(own[item].begin(), own[item].end());
      for (const std::string& name : names) {
        if (!here.contains(name)) {
          elsewhere[item].insert(name);
        }
      }
    }
  }
  return elsewhere;
}

Json joined_model(Json own, const StoredItem& stored) {
  if (stored.kind != kinds::kModel || stored.rank_values.empty() || !own.is_object()) {
    return own;
  }
  const Json first = own;
  for (const Json* value : all_values(first, stored)) {
    for (auto each = value->begin(); value->is_object() && each != value->end(); ++each) {
      own.emplace(each.key(), *each);
    }
  }
  return own;
}

std::set<std::string> keys_of_trained_parameters(const Manifest& manifest) {
  std::set<std::string> keys;
  for (const auto& [name, item] : manifest.items) {
    if (item.kind == kinds::kOptimizer) {
      for (const Json* value : all_values(item.value, item)) {
        keys.merge(keys_of_parameters(*value));
      }
    }
  }
  return keys;
}

bool is_saved_in_parts(const StoredItem& optimizer) {
  if (optimizer.rank_values.empty()) {
    return false;
  }
  const std::set<std::string> first = keys_of_parameters(optimizer.value);
  return std::ranges::any_of(optimizer.rank_values, [&](const auto& each) {
    return keys_of_parameters(each.second) != first;
  });
}

Json optimizer_part(const Json& own, const StoredItem& stored,
                    c10::function_ref<bool(const std::string& key)> wanted) {
  Json part = {
      {"param_groups", Json::array()}, {"parameters", Json::array()}, {"state", Json::object()}};
  std::vector<JoinedGroup> groups;
  std::set<std::string> seen;
  for (const Json* value : all_values(own, stored)) {
    const Json& parameters = array_at(*value, "parameters");
    const Json& states = object_at(*value, "state");
    size_t position = 0;
    size_t index = 0;
    for (const Json& saved : array_at(*value, "param_groups")) {
      groups.resize(std::max(groups.size(), ++index), {.options = object_at(saved, "options")});
      JoinedGroup& group = groups[index - 1];
      for (int64_t left = count_at(saved, "size"); left > 0; --left, ++position) {
        if (position >= parameters.size() || !parameters[position].contains("key")) {
          throw Fault("it was saved without its model, so it cannot be divided among pipeline ",
                      "stages. Load it on the ranks that saved it");
        }
        const std::string key = string_at(parameters[position], "key");
        if (!wanted(key) || !seen.insert(key).second) {
          continue;
        }
        join(group, index - 1, object_at(saved, "options"), parameters[position]);
        if (states.contains(key)) {
          part["state"][key] = states[key];
        }
      }
    }
  }
  for (const JoinedGroup& group : groups) {
    part["param_groups"].push_back({{"size", group.parameters.size()}, {"options", group.options}});
    part["parameters"].insert(part["parameters"].end(), group.parameters.begin(),
                              group.parameters.end());
  }
  return part;
}

}  // namespace shardine::detail
