#pragma once

// The steps of matrix rules, which need the other ranks' shards. See Note [Rules].

#include "comm/collectives.h"
#include "optim/rule_table.h"
#include "sharding/shard_spec.h"

#include <c10/util/FunctionRef.h>

namespace shardine::detail {

/// Runs the rule's element-wise `update` once, with the update's own entry and progress.
using RunUpdate = c10::function_ref<void(const Update&)>;

/// Collective, before anything changes: throws unless all ranks have gradients for the same
/// parameters.
void agree_on_matrices(const RuleRow& rule, std::span<const Entry> entries);
/// Collective.
void step_matrices(const RuleRow& rule, std::span<const Update> updates, RunUpdate run);

/// The updates of parameters that the same ranks hold, on one device and in one precision.
struct MatrixBatch {
  Site site;
  std::vector<const Update*> updates;
  /// Both are null for parameters that are this rank's alone.
  std::shared_ptr<Collectives> shards;
  std::shared_ptr<Collectives> replicas;
};

inline at::IntArrayRef full_shape_of(const Entry& entry) {
  return entry.spec != nullptr ? entry.spec->shape() : entry.param->sizes();
}

/// Runs `update` on the weights alone, with `direction` in the place of the gradient. The rule
/// gets `scalar` as the first of its progress.
void update_weights(const Update& update, const at::Tensor& direction, double scalar,
                    RunUpdate run);

void step_muon(const MatrixBatch& batch, RunUpdate run);
void step_adafactor(const MatrixBatch& batch, RunUpdate run);

}  // namespace shardine::detail
