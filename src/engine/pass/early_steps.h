#pragma once

// Note [Early steps]
// A parameter that steps in backward gets its reduced gradient as soon as the sum is complete, and
// not when the backward ends. That writes weights, which other ranks may read from shared memory or
// all-gather. So each rank offers such a gradient only after it has left all calls that use the
// parameter, and a complete sum then means that no rank needs the old weights.
//
// That is only a forecast. A parameter for which this rank had no gradient at its turn waits for
// the end of the backward, as those of the root do. A later read or gradient of one that had is an
// error, after which the model must be loaded again.

#include "engine/pass/call.h"
#include "engine/route/route.h"

#include <deque>
#include <unordered_set>

namespace shardine::detail {

/// Delivers those gradients for one backward.
class EarlySteps {
 public:
  EarlySteps(Communicator& communicator, Route& route)
      : communicator_(communicator), route_(route) {}

  /// Throws if they would step in a backward that is only meant to accumulate.
  static void check_options(const ParameterList& parameters);

  /// For each gradient that is about to be offered, in turn.
  void note_offer(Parameter& parameter);
  /// Throws if the backward is about to compute with a weight that may have been stepped.
  void check_read(const ParameterList& parameters) const;
  /// Steps those whose sums are complete.
  void deliver_summed();
  /// After all sums: throws if one that has been stepped has got another.
  void check_no_late_gradient() const;

  /// For one whose gradient has been delivered when the backward ended.
  void note_delivered(const std::shared_ptr<Parameter>& parameter);
  [[nodiscard]] bool was_offered(const Parameter& parameter) const;
  /// If some have been stepped, each later use of the model throws on all ranks, until a load.
  void note_failure() const noexcept;

 private:
  Communicator& communicator_;
  Route& route_;
  size_t offers_ = 0;
  /// With the number of its offer.
  std::deque<std::pair<size_t, std::shared_ptr<Parameter>>> waiting_;
  std::unordered_set<const Parameter*> offered_;
  ParameterList stepped_;
};

}  // namespace shardine::detail
