#pragma once

#include "engine/pass/pass.h"

#include <map>
#include <string>
#include <vector>

namespace shardine::detail {

/// The forward of an outermost unit, with all the units that it calls.
class ForwardPass final : public Pass {
 public:
  ForwardPass(PassContext& context, const Unit& outermost);
  ~ForwardPass() override;

  /// A forward may run its inner units on threads of its own, until `stop_inviting`.
  [[nodiscard]] bool invites(const Unit& unit) const override {
    return invites_ && is_open(unit) && !running().empty() &&
           running().front()->unit.get() != &unit;
  }
  void stop_inviting() { invites_ = false; }

  std::shared_ptr<Call> enter(const std::shared_ptr<Unit>& unit, Refresh refresh) override;
  void leave_by_error(const std::shared_ptr<Call>& call) override;
  void note_gradient(Parameter& parameter) override;

  /// Collective, after the outermost call. Returns whether any rank has run a backward inside it.
  bool finish();

 protected:
  Buffers before_opening(const std::shared_ptr<Unit>& root,
                         const ParameterList& parameters) override;
  void after_opening(const Units& tree, const ParameterList& parameters,
                     const ParameterList& added) override;
  void note_use(const ParameterList& parameters, uint64_t time) override;
  void after_forward(Call& call) override;
  void stop(const std::shared_ptr<Call>& call) override;

 private:
  /// After the last forward of a call: reshards it as its policy says.
  void prepare_backward(Call& call);
  Buffers due_buffers(const std::shared_ptr<Unit>& root, const ParameterList& parameters,
                      Buffers buffers);

  bool has_outermost_ = false;
  bool invites_ = true;
  /// Calls of lists that wait for their next module, by their unit's number.
  std::map<uint64_t, std::shared_ptr<Call>> paused_;
  /// Whether it is of a part. That adds to the forward before it, and undoes nothing of that.
  bool is_of_part_;
  /// Those of the part's parameters that were kept for the backward.
  ParameterList kept_before_;
  /// A digest of the parameters that it has left partly sharded.
  uint64_t partly_sharded_ = 0;
  /// For `ReplicaBuffers`: each root with a parameter, which has its id only after the opening.
  std::vector<std::pair<std::shared_ptr<Unit>, std::shared_ptr<Parameter>>> trained_replicas_;
  /// All that it has opened. Were a unit that is not running to show shards, a parent could write
  /// them while other ranks read.
  ParameterList shown_;
  std::vector<std::shared_ptr<void>> edges_;  ///< see `add_edge_to_handle`
  bool has_inner_backward_ = false;
  std::string failed_position_;
  /// The next pass prefetches in this pass's order.
  std::weak_ptr<Unit> last_entered_;
  std::weak_ptr<Unit> last_left_;
};

}  // namespace shardine::detail
