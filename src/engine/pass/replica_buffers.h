#pragma once

#include "engine/unit.h"

#include <map>

namespace shardine::detail {

/// The replicated models whose buffers a forward with gradients may have changed. They take rank
/// 0's when the backward ends, since a local forward could not. See Note [Buffers].
class ReplicaBuffers {
 public:
  /// `id` is that of one of the model's parameters.
  void note_training(const std::shared_ptr<Unit>& root, uint64_t id);
  /// A collective forward has taken what was due.
  void note_evaluation(const Unit& root);
  [[nodiscard]] bool may_differ(const Unit& root) const;
  /// The buffers that are due now. Their names tell the models apart.
  Buffers take_due();

 private:
  std::map<uint64_t, std::weak_ptr<Unit>> roots_;
};

}  // namespace shardine::detail
