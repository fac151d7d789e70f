#include "frontend/saving/items.h"

#include "checkpoint/format/values.h"
#include "comm/offer.h"
#include "compat/storage.h"
#include "device/memory.h"
#include "frontend/saving/optimizer_item.h"
#include "frontend/saving/state_access.h"
#include "optim/loss_scale.h"

#include <c10/util/overloaded.h>

namespace shardine::detail {
namespace {

/// The commit of a load. The `change_of` that makes it throws if what was read does not fit.
using Change = std::function<void()>;

void add_module(Item& item, const torch::nn::Module& module) {
  for (const auto& tensors : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& tensor : tensors) {
      if (is_locked(tensor.value())) {
        throw Fault(in_quotes(item.name),
                    " is the module of a sharded model. Pass the model itself");
      }
      check_plain(item.name + "." + tensor.key(), tensor.value());
      item.value[tensor.key()] = item.add(tensor.value());
    }
  }
}

Json json_of(const Plain& plain) {
  return std::visit(c10::overloaded([](const auto& value) { return Json(value); },
                                    [](double number) { return number_value(number); },
                                    [](const std::vector<double>& numbers) {
                                      Json list = Json::array();
                                      for (const double number : numbers) {
                                        list.push_back(number_value(number));
                                      }
                                      return list;
                                    }),
                    plain);
}

template <typename T>
T plain_in(const Json& value) {
  const Json& json = untagged(value);
  if constexpr (std::same_as<T, double>) {
    return number_in(json);
  } else if constexpr (std::same_as<T, std::vector<int64_t>> ||
                       std::same_as<T, std::vector<double>>) {
    if (!json.is_array()) {
      throw Fault("it is of type ", json.type_name(), ", not a list");
    }
    T list;
    for (const Json& member : json) {
      list.push_back(plain_in<typename T::value_type>(member));
    }
    return list;
  } else {
    const bool is_too_large = json.is_number_unsigned() && json.get<int64_t>() < 0;
    if (std::same_as<T, int64_t> ? !json.is_number_integer() || is_too_large
                                 : json.type() != Json(T()).type()) {
      throw Fault("the variable cannot hold ", in_quotes(json_text(json)));
    }
    return json.get<T>();
  }
}

template <typename T>
T member_in(const Json& object, const char* key) {
  if (!object.contains(key)) {
    throw Fault("'", key, "' is missing");
  }
  return plain_in<T>(object[key]);
}

/// Under the names of torch's. A scaler that is not enabled has no state.
Json json_of(const GradScaler& scaler) {
  if (!scaler.is_enabled()) {
    return Json::object();
  }
  const GradScaler::StateDict dict = scaler.state_dict();
  return {{"scale", dict.scale},
          {"growth_factor", dict.growth_factor},
          {"backoff_factor", dict.backoff_factor},
          {"growth_interval", dict.growth_interval},
          {"_growth_tracker", dict.growth_tracker}};
}

Change change_of(GradScaler* scaler, const Item& /*item*/, const Loaded& loaded) {
  if (!scaler->is_enabled()) {
    return [] {};
  }
  const Json& json = loaded.value;
  const GradScaler::StateDict dict{
      member_in<double>(json, "scale"), member_in<double>(json, "growth_factor"),
      member_in<double>(json, "backoff_factor"), member_in<int64_t>(json, "growth_interval"),
      member_in<int64_t>(json, "_growth_tracker")};
  GradScaler().load_state_dict(dict);  // which checks it
  return [=] { scaler->load_state_dict(dict); };
}

Json json_of(const optim::Schedule::StateDict& dict) {
  return {
      {"base_lrs", json_of(dict.base_lrs)}, {"steps", dict.steps},
      {"reduction", dict.reduction},        {"best", dict.best ? number_value(*dict.best) : Json()},
      {"bad_reports", dict.bad_reports},    {"cooldown_left", dict.cooldown_left}};
}

Change change_of(optim::Schedule* schedule, const Item& /*item*/, const Loaded& loaded) {
  const Json& json = loaded.value;
  optim::Schedule::StateDict dict{.base_lrs = member_in<std::vector<double>>(json, "base_lrs"),
                                  .steps = member_in<int64_t>(json, "steps"),
                                  .reduction = member_in<double>(json, "reduction"),
                                  .bad_reports = member_in<int64_t>(json, "bad_reports"),
                                  .cooldown_left = member_in<int64_t>(json, "cooldown_left")};
  if (!json.value("best", Json()).is_null()) {
    dict.best = member_in<double>(json, "best");
  }
  return StateAccess::prepare(*schedule, dict);
}

Change change_of(const Variable& variable, const Item& /*item*/, const Loaded& loaded) {
  if (!variable.assign) {
    throw Fault("it is a constant here. Pass a variable");
  }
  const Plain plain = std::visit(
      [&]<typename T>(const T&) { return Plain(plain_in<T>(loaded.value)); }, variable.get());
  if (!variable.assign(plain, /*is_real=*/false)) {
    throw Fault("the variable cannot hold ", json_text(loaded.value));
  }
  return [=] { variable.assign(plain, /*is_real=*/true); };
}

Change change_of(optim::Optimizer* optimizer, const Item& /*item*/, const Loaded& loaded) {
  return prepare_optimizer(*optimizer, loaded);
}

/// A model or a tensor.
Change change_of(const auto& /*target*/, const Item& item, const Loaded& loaded) {
  return [tensors = item.tensors, read = loaded.tensors]() mutable {
    const PlainTensorScope plain;
    for (auto& [rows, like] : read) {
      if (like && tensors[*like].local().is_meta()) {
        leave_meta_device(tensors[*like].local(), rows.clone());  // another may have read the same
      } else if (like) {
        tensors[*like].local().copy_(rows);
      }
      rows.reset();
    }
  };
}

}  // namespace

Group group_of_state(const State& state, const std::optional<Group>& chosen) {
  if (chosen) {
    return *chosen;
  }
  for (const auto& [name, stateful] : state) {
    const Group group = std::visit(
        c10::overloaded(
            [](const auto&) { return Group(); },
            [](const ShardedModel& model) { return model.group(); },
            [](const Shard& shard) { return shard.group(); },
            [](optim::Optimizer* optimizer) { return optimizer->parameters()[0].group(); }),
        StateAccess::target(stateful));
    if (group.size() > 1) {
      return group;
    }
  }
  return {};
}

Group group_to_save(const State& state, const std::optional<Group>& chosen, const Path& path) {
  Group group = group_of_state(state, chosen);
  if (chosen || group.size() > 1) {
    return group;
  }
  return ranks_that_join("save", Stages(group, "save", path, "").site().topic);
}

void reshard_models(const State& state) {
  for (const auto& [name, stateful] : state) {
    if (const auto* model = std::get_if<ShardedModel>(&StateAccess::target(stateful))) {
      model->reshard();
    }
  }
}

Item item_of(const NamedStateful& entry, bool is_load) {
  Item item{.name = entry.name, .kind = kinds::kValue, .value = Json::object()};
  std::visit(
      c10::overloaded(
          [&](const ShardedModel& model) {
            item.kind = kinds::kModel;
            for (const auto& [name, shard] : model.state_dict()) {
              if (!StateAccess::leaves_out(entry.stateful, name)) {
                item.value[name] = item.add(shard);
              }
            }
          },
          [&](const torch::nn::Module* module) {
            item.kind = kinds::kModel;
            add_module(item, *module);
          },
          [&](optim::Optimizer* optimizer) { describe_optimizer(*optimizer, item, is_load); },
          [&](GradScaler* scaler) {
            item = {entry.name, kinds::kScaler, "GradScaler", json_of(*scaler)};
          },
          [&](optim::Schedule* schedule) {
            item = {entry.name, kinds::kSchedule, "Schedule", json_of(schedule->state_dict())};
          },
          [&](const Shard& shard) { item.value = item.add(shard); },
          [&](const Variable& variable) { item.value = json_of(variable.get()); }),
      StateAccess::target(entry.stateful));
  return item;
}

LoadTarget load_target_of(const NamedStateful& entry) {
  const auto prepare = [&entry](const Loaded& loaded, LoadTransaction& transaction) {
    try {
      transaction.on_commit(std::visit(
          [&](const auto& target) {
            return change_of(target, item_of(entry, /*is_load=*/true), loaded);
          },
          StateAccess::target(entry.stateful)));
    } catch (const Fault& fault) {
      throw Fault(in_quotes(entry.name), " does not fit: ", fault.what());
    }
  };
  return {item_of(entry, /*is_load=*/true), prepare};
}

}  // namespace shardine::detail
