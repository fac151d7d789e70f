#include "engine/unit.h"

#include <unordered_set>

namespace shardine::detail {

uint64_t digest_of(const Unit& unit) {
  uint64_t digest = hash_of(unit.name, hash_of(unit.controls.unshards_in_backward ? "" : "-"));
  for (const auto* list : {&unit.controls.forward_prefetch, &unit.controls.backward_prefetch}) {
    for (const auto& entry : *list) {
      const auto other = entry.lock();
      digest = hash_of(other ? other->name : "", digest);
    }
    digest = hash_of("\n", digest);
  }
  return digest;
}

Units tree_of(const std::shared_ptr<Unit>& root) {
  Units units{root};
  std::unordered_set<const Unit*> seen{root.get()};
  for (size_t i = 0; i < units.size(); ++i) {
    for (const auto& child : units[i]->children) {
      if (seen.insert(child.get()).second) {
        units.push_back(child);
      }
    }
  }
  return units;
}

ParameterList parameters_of(const Units& units) {
  ParameterList parameters;
  std::unordered_set<const Parameter*> seen;
  for (const auto& unit : units) {
    for (const auto& parameter : unit->parameters) {
      if (seen.insert(parameter.get()).second) {
        parameters.push_back(parameter);
      }
    }
  }
  return parameters;
}

void discard_unreduced(const std::shared_ptr<Unit>& root) {
  for (const auto& parameter : parameters_of(tree_of(root))) {
    parameter->gradient().discard();
  }
}

}  // namespace shardine::detail
