#pragma once

#include "engine/pass/call.h"

namespace shardine::detail {

class Pass;

/// Follows autograd back through earlier calls: acquires each as it is reached, and releases those
/// that are done. Every pass has one, since a forward may run a backward too.
class BackwardWalk {
 public:
  explicit BackwardWalk(Pass& pass) : pass_(pass) {}

  /// Autograd has come to the outputs of this call. Returns whether that has acquired it.
  bool reach(const std::shared_ptr<Call>& call);
  [[nodiscard]] const Calls& reached() const { return reached_; }

  /// Looks for edits by the recomputations that have borrowed from a reached call.
  void inspect_borrowed();
  void inspect_borrowed(const Call& call);

 private:
  void release_later_than(const Call& call);
  ParameterList next_in_backward(const Call& reached, const Call& innermost);

  Pass& pass_;
  Calls reached_;
};

}  // namespace shardine::detail
