#pragma once

#include "engine/parameter/parameter.h"

#include <map>
#include <memory>

namespace shardine::detail {

/// The adopted parameters of a group, by id.
class Registry {
 public:
  void add(const std::shared_ptr<Parameter>& parameter) { by_id_[parameter->id()] = parameter; }
  /// Throws if this rank no longer has it.
  [[nodiscard]] std::shared_ptr<Parameter> at(uint64_t id) const;
  /// In order of id.
  ParameterList living();

 private:
  std::map<uint64_t, std::weak_ptr<Parameter>> by_id_;
};

}  // namespace shardine::detail
