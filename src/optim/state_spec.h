#pragma once

// How each tensor of a parameter's state is stored. A null `ShardSpec` means a full tensor.

#include "optim/rule_table.h"
#include "sharding/shard_spec.h"

namespace shardine::detail {

struct StateSpec {
  enum class Form : uint8_t {
    kNone,
    kLikeParameter,
    kCodes,   ///< contiguous, with the parameter's shape, and with scales
    kFactor,  ///< replicated
  };

  Form form = Form::kNone;
  at::ScalarType dtype = at::kFloat;
  std::vector<int64_t> factor_shape = {};

  static StateSpec of(const RuleRow& rule, const Plan& plan, size_t slot, const at::Tensor& param,
                      const ShardSpec* spec);
};

/// Whether a step must know how the parameters are sharded.
inline bool needs_spec(const RuleRow& rule, const Plan& plan) {
  return plan.is_small() || rule.traits.is_matrix_rule;
}
inline bool needs_master(const Plan& plan, const at::Tensor& param) {
  return plan.master_weights &&
         (param.scalar_type() == at::kBFloat16 || param.scalar_type() == at::kHalf);
}
/// Random bits depend on the step, so then every rule counts them.
inline bool counts_steps(const RuleRow& rule, const Plan& plan) {
  return rule.traits.counts_steps || plan.is_small();
}

/// That of the scales of a tensor's codes: a matrix with a number for each block of each row.
ShardSpec spec_of_scales(const ShardSpec& of_codes);
/// This rank's shape of them.
std::vector<int64_t> shape_of_scales(const at::Tensor& codes);
/// This rank's part, from that or from all of them. Undefined if they are neither, or if a shard
/// has only a part of a block.
at::Tensor own_scales(const at::Tensor& scales, const at::Tensor& codes, const ShardSpec* spec);

/// Why this parameter cannot have these options, or nothing.
std::string objection_to_parameter(const RuleRow& rule, const Plan& plan, const at::Tensor& param,
                                   const ShardSpec* spec);

/// The same for the codes and the scales that it has in a slot, from a load or an earlier step.
std::string objection_to_codes(const RuleRow& rule, size_t slot, const at::Tensor& codes,
                               const at::Tensor& scales, const ShardSpec* spec);

/// For an entry whose state is complete, in the step with that number.
codec::Coding coding_of(const Plan& plan, const Entry& entry, double step);

}  // namespace shardine::detail
