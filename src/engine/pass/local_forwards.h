#pragma once

// Note [Local forwards]
// A forward is collective, because its opening agreement comes after every rank's step. One without
// gradients needs none if this rank has all the weights anyway: they are replicated, or the user
// has unsharded them. It is then no pass. It has its whole tree of units from start to end, so the
// calls inside it have nothing to do, whatever their grad mode.

#include "engine/pass/pass.h"

#include <list>
#include <unordered_set>

namespace shardine::detail {

/// The forwards that this rank runs by itself. The engine's lock guards it.
class LocalForwards {
 public:
  explicit LocalForwards(PassContext& context) : context_(context) {}

  /// Whether another thread's local forward has begun with this unit, so that this one must wait.
  [[nodiscard]] bool is_taken(const Unit& unit) const;
  /// Whether a running one has the weights of this unit's tree.
  [[nodiscard]] bool covers(const Unit& unit) const;
  /// Outside a pass. Returns null if this forward must be collective.
  std::shared_ptr<Call> begin(const std::shared_ptr<Unit>& root, Refresh refresh);
  /// For any call of the kind `kLocal`, once or more.
  void end(const std::shared_ptr<Call>& call);

 private:
  struct Forward {
    std::shared_ptr<Call> call;
    std::unordered_set<const Parameter*> parameters = {};
    ParameterList borrowed = {};
  };

  [[nodiscard]] bool is_replica(const Parameter& parameter) const;
  [[nodiscard]] bool has(const Parameter& parameter) const;
  void borrow(Parameter& parameter);

  PassContext& context_;
  std::list<Forward> running_;
};

}  // namespace shardine::detail
