#include "checkpoint/matcher.h"
#include "checkpoint/values.h"

#include <algorithm>
#include <array>

namespace shardine::detail {
namespace {

/// State that is one number even where its parameter is a scalar too.
constexpr std::array<std::string_view, 4> kCounters{"step", "mu_product", "eta", "mu"};

}  // namespace

void Matcher::match_optimizer(const Item& item, Loaded& loaded) {
  loaded.value = optimizer_for(item, loaded.value, keys_);
  Json& states = loaded.value["state"];
  for (size_t index = 0; index < states.size(); ++index) {
    const Shard& parameter = item.tensors[index];
    check_storable(c10::str("parameter ", index), parameter, group_);
    if (parameter.local().is_meta()) {
      throw Fault("its parameters are on the meta device. Load the model alone first");
    }
    check_local_state(states[index], parameter, index);
    each_tensor_in(states[index], "", [&](Json& key, const std::string& path) {
      const bool is_counter = parameter.shape().empty() && !path.empty() &&
                              std::ranges::count(kCounters, path.substr(1)) > 0;
      const bool is_inner =
          path.find(kLocalTag) != std::string::npos || path.find(kSubclassTag) != std::string::npos;
      const bool is_shaped =
          source_.type_of(key).shape == parameter.shape() && !is_counter && !is_inner;
      want(key, item, is_shaped ? std::optional(index) : std::nullopt, loaded);
    });
  }
  each_tensor_in(loaded.value["param_groups"], "",
                 [&](Json& key, const std::string&) { want(key, item, std::nullopt, loaded); });
}

}  // namespace shardine::detail
