#pragma once

#include "comm/communicator.h"
#include "engine/route/reduction.h"

#include <c10/util/FunctionRef.h>

namespace shardine::detail {

/// How the gradients of one backward become reduced shards: by a reduce-scatter, and an all-reduce
/// among replicas. All ranks must offer the same reductions in the same order.
class Reducer {
 public:
  Reducer() = default;
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  virtual ~Reducer() = default;

  virtual void offer(Reduction reduction) = 0;
  /// Moves offered reductions along, as far as that takes no waiting.
  virtual void poll(const Site& /*site*/) {}
  /// Works until no other rank can come to wait for this one. The program may then block in a
  /// collective of its own.
  virtual void advance(const Site& /*site*/) {}
  /// Whether the sum of this backward's offer with that number has been made, or on an accelerator
  /// queued.
  [[nodiscard]] virtual bool has_summed(size_t offer) const = 0;
  /// Sums all that was offered. It calls `agree`, the closing agreement of the pass, once: before
  /// or after its own work, as it needs.
  virtual void finish(const Site& site, c10::function_ref<void()> agree) = 0;
  /// Forgets the reductions of a backward that has failed.
  virtual void abandon() = 0;
};

}  // namespace shardine::detail
