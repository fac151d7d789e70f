#pragma once

// Note [Copies]
// A tensor that is not sharded over all the ranks of a save is *local*. It is one rank's own, as a
// buffer is, or is sharded over some ranks: a pipeline stage's weight, or one that tensor
// parallelism leaves alone. Other ranks may have a *copy* under the same key, or nothing. A copy
// goes by the first of the ranks that hold it, its *owner*.

#include "checkpoint/item.h"
#include "checkpoint/stages.h"

namespace shardine::detail {

/// What one rank knows of the copies of its tensors.
class Copies {
 public:
  enum class Compare : uint8_t { kAll, kSharded };

  /// Collective. Throws unless the ranks that a tensor is sharded over all have it, alike and at
  /// the same optimizer step. It reads only those tensors that have several copies.
  Copies(const Stages& stages, const std::map<std::string, Shard>& tensors, Compare compare);

  /// Whether this rank's copy has the lowest owner, as it does if there is no other.
  [[nodiscard]] bool is_first(const std::string& key) const { return !later_.contains(key); }
  /// Whether it was compared with the first copy, and differs.
  [[nodiscard]] bool differs(const std::string& key) const {
    return !is_first(key) && later_.at(key);
  }

 private:
  std::map<std::string, bool> later_;
};

}  // namespace shardine::detail
