#pragma once

#include <shardine/checkpoint.h>
#include <shardine/optim/schedule.h>
#include <shardine/sharded.h>

namespace shardine::detail {

/// What checkpoints and the Trainer need of the public classes, and users do not.
struct StateAccess {
  static const Stateful::Target& target(const Stateful& stateful) { return stateful.target_; }
  static Stateful leaving_out(const ShardedModel& model,
                              std::function<bool(const std::string&)> test) {
    Stateful part(model);
    part.leaves_out_ = std::move(test);
    return part;
  }
  static bool leaves_out(const Stateful& model, const std::string& name) {
    return model.leaves_out_ && model.leaves_out_(name);
  }
  static Saving saving(std::shared_ptr<PendingSave> pending) { return Saving(std::move(pending)); }

  /// Also after a backward that stepped only some parameters, where `state_dict()` throws.
  static optim::StateDict state_to_replace(const optim::Optimizer& optimizer) {
    return optimizer.present_state();
  }

  // These check saved state, and return the change, which cannot fail.

  /// The optimizer takes over, without a copy, the tensors that are stored as it needs them.
  static std::function<void()> prepare(optim::Optimizer& optimizer, const optim::StateDict& dict);
  static std::function<void()> prepare(optim::Schedule& schedule,
                                       const optim::Schedule::StateDict& dict);

  static void set_max_grad_norm(optim::Optimizer& optimizer, double norm);
  /// The shards of the parameters, under each of their names.
  static std::map<std::string, at::Tensor> weights_by_name(const ShardedModel& model);
  static void discard_unreduced(const ShardedModel& model);
  static void level_buffers(const ShardedModel& model);
};

}  // namespace shardine::detail
