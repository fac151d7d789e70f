#pragma once

#include <shardine/checkpoint.h>

#include <set>

namespace shardine::detail {

/// The weights of a model that are frozen now, which a checkpoint may leave out.
class FrozenWeights {
 public:
  explicit FrozenWeights(const ShardedModel& model);

  [[nodiscard]] Stateful rest_of_model() const;
  /// Collective: of their names and present values. It does not depend on the sharding.
  [[nodiscard]] std::string digest() const;

 private:
  const ShardedModel& model_;
  std::set<std::string> names_;
};

}  // namespace shardine::detail
