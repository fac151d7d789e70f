#include "frontend/saving/state_access.h"

#include "engine/engine.h"
#include "optim/rule_table.h"

namespace shardine::detail {

std::function<void()> StateAccess::prepare(optim::Optimizer& optimizer,
                                           const optim::StateDict& dict) {
  return optimizer.prepare_load(dict, /*keeps_tensors=*/true);
}

std::function<void()> StateAccess::prepare(optim::Schedule& schedule,
                                           const optim::Schedule::StateDict& dict) {
  schedule.check_fit(dict);
  return [&schedule, dict] { schedule.load_state_dict(dict); };
}

void StateAccess::set_max_grad_norm(optim::Optimizer& optimizer, double norm) {
  const size_t offset = rule_named(optimizer.name()).offset_of("max_grad_norm");
  for (size_t group = 0; group < optimizer.param_group_count(); ++group) {
    std::vector<double> options = optimizer.flat_options(group);
    options[offset] = norm;
    optimizer.set_flat_options(group, options);
  }
}

std::map<std::string, at::Tensor> StateAccess::weights_by_name(const ShardedModel& model) {
  std::unordered_set<const c10::TensorImpl*> parameters;
  for (const Shard& shard : model.parameters()) {
    parameters.insert(shard.local().unsafeGetTensorImpl());
  }
  std::map<std::string, at::Tensor> weights;
  for (const auto& [name, shard] : model.state_dict()) {
    if (parameters.contains(shard.local().unsafeGetTensorImpl())) {
      weights[name] = shard.local();
    }
  }
  return weights;
}

void StateAccess::level_buffers(const ShardedModel& model) {
  model.root()->engine->level_buffers(*model.root());
}

void StateAccess::discard_unreduced(const ShardedModel& model) {
  detail::discard_unreduced(model.root());
}

}  // namespace shardine::detail
