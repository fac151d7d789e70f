#pragma once

// Note [Local forwards]
// A forward is collective, because its opening agreement comes after every rank's step. One without
// gradients needs none if this rank has all the weights anyway: they are replicated, or the user
// has unsharded them. It is then no pass. It has its whole tree of units from start to end, so the
// calls inside it have nothing to do. If it turns gradients on, a backward reaches it as any call.
//
// Nor does a part of the root need an agreement while the root's weights wait for its backward. So
// ranks may call the head on unequal numbers of chunks.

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
  /// As `Pass::leave` does.
  void hook_outputs(const std::shared_ptr<Call>& call, std::span<at::Tensor> outputs,
                    const std::function<void()>& reached);
  /// For any call of the kind `kLocal`, once or more.
  void end(const std::shared_ptr<Call>& call);

 private:
  struct Forward {
    std::shared_ptr<Call> call;
    std::unordered_set<const Parameter*> parameters = {};
    ParameterList borrowed = {};
    ParameterList acquired = {};
    std::vector<std::shared_ptr<void>> edges = {};  ///< see `add_edge_to_handle`
  };

  [[nodiscard]] bool is_replica(const Parameter& parameter) const;
  [[nodiscard]] bool has(const Parameter& parameter) const;
  /// The parameters of the unit's tree, if this rank can evaluate it alone. Otherwise none.
  ParameterList to_evaluate(const std::shared_ptr<Unit>& root, Refresh refresh);
  void borrow(Parameter& parameter);
  void give_back(const Forward& forward);
  void refuse_edits(const Forward& forward);

  PassContext& context_;
  std::list<Forward> running_;
};

}  // namespace shardine::detail
