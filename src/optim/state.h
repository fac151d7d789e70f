#pragma once

#include "optim/rule_table.h"
#include "optim/update.h"

#include <map>
#include <set>
#include <string>
#include <vector>

namespace shardine::detail {

/// What follows the name of a state tensor in those of its codes and their scales.
inline constexpr const char* kCodesSuffix = ".codes";
inline constexpr const char* kScalesSuffix = ".scales";

/// One entry of a parameter's state.
struct StateKey {
  enum class Kind : uint8_t { kTensor, kCodes, kMaster, kFactor, kScales, kStep, kScalar };

  std::string name;
  Kind kind;
  size_t index = 0;

  /// Whether it has the parameter's shape.
  [[nodiscard]] bool is_shaped() const { return kind <= Kind::kMaster; }
  [[nodiscard]] bool is_number() const { return kind >= Kind::kStep; }
  /// Whether the entry has its values under another key, so that this one must go.
  [[nodiscard]] bool is_superseded_in(const Entry& entry) const;
  [[nodiscard]] Borrowed& in(Entry& entry) const;
};

/// All that this rule may keep: what torch does, in its order, and then the rest.
std::vector<StateKey> state_keys(const RuleRow& rule);

/// The state that any rule keeps as one number, such as "step". Its shape does not tell it from
/// the other state of a parameter that is a scalar too.
const std::set<std::string>& scalar_state_names();

/// The state that is replicated, even if it happens to have its parameter's shape.
const std::set<std::string>& factor_state_names();

/// Makes the state that is missing, and brings the rest to the parameter's device and precision.
/// What the plan does not use is left out of the entry. Returns whether a state tensor is new.
bool complete_state(const RuleRow& rule, const Plan& plan, Entry& entry);

/// Whether `complete_state` would have nothing to do. It only reads.
bool is_state_complete(const RuleRow& rule, const Plan& plan, const Entry& entry);

using NamedState = std::map<std::string, at::Tensor>;

/// A copy of saved state, where a step of `param` needs it. Throws if it does not fit; `name` is
/// for the error. Keys that no rule knows are left out. With `keeps_tensors`, a tensor that is
/// already stored as a step needs it is not copied.
NamedState fitted_state(const RuleRow& rule, const Plan& plan, const std::string& name,
                        const at::Tensor& param, const ShardSpec* spec, const NamedState& saved,
                        bool keeps_tensors);

/// Makes the master that `param` has in any other optimizer give way to one that was just loaded.
void forget_master(const at::Tensor& param);

}  // namespace shardine::detail
