#pragma once

// Note [The order of reductions]
// Autograd runs later nodes first. So once a backward reaches a call, the gradients of parameters
// that were first used after that call are complete. They are reduced in the reverse order of first
// use on rank 0. That order is only a forecast, made to save memory: whatever arrives
// after its turn is reduced when the backward ends.
//
// Most graphs tell more: when each gradient arrives. If all ranks foresee the same, gradients are
// reduced in that order, each as it arrives. It is then still in the cache, and so is its memory
// when autograd takes it for the next. A head's gradient need not wait for the embedding's either.
// `native` buckets keep the first order, since each is a whole unit, as in FSDP2. So does a
// backward that steps, in which a gradient waits for the end of its calls. See Note [Early steps].

#include "engine/parameter/registry.h"
#include "engine/route/route.h"

#include <deque>
#include <unordered_map>
#include <unordered_set>

namespace shardine::detail {

/// The order in which all ranks reduce the gradients of one backward.
class ReductionOrder {
 public:
  /// Collective: the agreement that opens a backward, which may reach any of `living`.
  void agree(Communicator& communicator, Route& route, const Site& site,
             const ParameterList& living);

  [[nodiscard]] bool is_foreseen() const { return is_foreseen_; }
  [[nodiscard]] bool awaits(const Parameter& parameter) const {
    return awaited_.contains(&parameter);
  }
  void note_arrival(const Parameter& parameter) { awaited_.erase(&parameter); }
  /// Takes the next parameter if its gradient is complete: it was foreseen and has arrived, or the
  /// parameter was first used at `time` or later. Otherwise null.
  std::shared_ptr<Parameter> take_complete(uint64_t time);

 private:
  std::deque<std::shared_ptr<Parameter>> waiting_;
  bool is_foreseen_ = false;
  /// Filled beforehand: small allocations between those of gradients would fragment the heap.
  std::unordered_set<const Parameter*> awaited_;
  /// In a backward that steps: the leaves that are sure to get a gradient, if that is known.
  std::optional<std::unordered_map<const c10::TensorImpl*, uint64_t>> coming_;
};

}  // namespace shardine::detail
