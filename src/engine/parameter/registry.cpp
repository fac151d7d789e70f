#include "engine/parameter/registry.h"

#include "base/text.h"

#include <shardine/error.h>

namespace shardine::detail {

std::shared_ptr<Parameter> Registry::at(uint64_t id) const {
  const auto found = by_id_.find(id);
  if (auto parameter = found != by_id_.end() ? found->second.lock() : nullptr) {
    return parameter;
  }
  throw Error(error_text("gather", "another rank uses a model that this rank has deleted. ",
                         "Keep a sharded model on all ranks or on none."));
}

ParameterList Registry::living() {
  ParameterList parameters;
  parameters.reserve(by_id_.size());
  std::erase_if(by_id_, [&](const auto& entry) {
    auto parameter = entry.second.lock();
    if (parameter) {
      parameters.push_back(parameter);
    }
    return !parameter;
  });
  return parameters;
}

}  // namespace shardine::detail
