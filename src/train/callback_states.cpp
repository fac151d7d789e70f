#include "train/callback_states.h"

#include <c10/util/Type.h>

#include <set>

namespace shardine::detail {
namespace {

std::string class_of(const Callback& callback) { return c10::demangle(typeid(callback).name()); }

std::string prefix_of(size_t position) { return c10::str("callback.", position, "."); }

struct SavedCallback {
  std::set<std::string> names;
  std::string type;  ///< version 0.1.0 did not write it
};

/// By prefix, in their order.
std::vector<std::pair<std::string, SavedCallback>> saved_callbacks(const Manifest& manifest) {
  std::map<std::pair<size_t, std::string>, SavedCallback> found;
  for (const auto& [key, item] : manifest.items) {
    const size_t end = key.find('.', key.find('.') + 1) + 1;
    if (key.starts_with("callback.") && end > 0) {
      found[{end, key.substr(0, end)}].names.insert(key.substr(end));
    }
  }
  std::vector<std::pair<std::string, SavedCallback>> saved;
  for (auto& [order, callback] : found) {
    const auto type = manifest.items.find("trainer." + order.second + "class");
    if (type != manifest.items.end() && type->second.value.is_string()) {
      callback.type = type->second.value;
    }
    saved.emplace_back(order.second, std::move(callback));
  }
  return saved;
}

}  // namespace

void add_callback_states(State& state, const Callbacks& callbacks) {
  for (size_t i = 0; i < callbacks.size(); ++i) {
    const State own = callbacks[i]->state();
    for (const auto& [name, stateful] : own) {
      state.push_back({prefix_of(i) + name, stateful});
    }
    if (!own.empty()) {
      state.push_back({"trainer." + prefix_of(i) + "class", class_of(*callbacks[i])});
    }
  }
}

std::vector<std::string> add_saved_callback_states(State& state, const Callbacks& callbacks,
                                                   const Manifest& manifest) {
  auto left = saved_callbacks(manifest);
  std::vector<std::string> notices;
  for (const auto& callback : callbacks) {
    const State own = callback->state();
    std::set<std::string> names;
    std::ranges::transform(own, std::inserter(names, names.end()), &NamedStateful::name);
    const auto saved = std::ranges::find_if(left, [&](const auto& each) {
      return each.second.names == names &&
             (each.second.type.empty() || each.second.type == class_of(*callback));
    });
    if (saved != left.end()) {
      for (const auto& [name, stateful] : own) {
        state.push_back({saved->first + name, stateful});
      }
      left.erase(saved);
    } else if (!own.empty()) {
      notices.push_back(c10::str("the checkpoint has no state of the callback ",
                                 class_of(*callback), ", which starts anew."));
    }
  }
  for (const auto& [prefix, saved] : left) {
    notices.push_back(c10::str("no callback takes the saved state of ",
                               saved.type.empty() ? prefix + "*" : saved.type,
                               ", so later checkpoints will lack it."));
  }
  return notices;
}

}  // namespace shardine::detail
