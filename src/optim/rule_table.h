#pragma once

#include "optim/update.h"

#include <shardine/optim/rule.h>

#include <span>
#include <string_view>
#include <vector>

namespace shardine::detail {

class Value;

struct Field {
  enum class Kind : uint8_t { kNumber, kPair, kFlag, kOptionalNumber, kOptionalFlag };

  const char* name;
  Kind kind;
  optim::rules::Bound bound;
  size_t offset;  ///< in the flat options

  [[nodiscard]] bool is_optional() const {
    return kind == Kind::kOptionalNumber || kind == Kind::kOptionalFlag;
  }
  [[nodiscard]] bool is_flag() const { return kind == Kind::kFlag || kind == Kind::kOptionalFlag; }
  [[nodiscard]] size_t width() const { return kind == Kind::kPair ? 2 : 1; }
};

/// What a group's options mean for a step.
struct Plan {
  optim::rules::Initial initial;
  bool maximize = false;
  std::optional<double> max_grad_norm;
  bool master_weights = false;
  std::optional<bool> foreach;
  bool differentiable = false;
};

/// A rule, with its type erased.
struct RuleRow {
  using Options = std::span<const double>;

  size_t index;  ///< in SHARDINE_RULES
  optim::rules::Traits traits;
  std::vector<Field> fields;
  std::vector<double> defaults;
  Plan (*plan)(Options options);
  void (*check_together)(Options options);
  /// Fills in the update's coefficients, and returns the progress after it.
  optim::rules::Progress (*prepare)(Update& update);
  /// Advances the progress only if the rule differentiates its scalars, and returns whether it
  /// does.
  bool (*update_tensors)(std::span<const Value> options, optim::rules::ProgressOf<Value>& progress,
                         Value& param, const Value& grad, optim::rules::State<Value>& state);

  /// In the flat options, of a field that the rule has.
  [[nodiscard]] size_t offset_of(std::string_view name) const;
  /// Throws `std::invalid_argument` for a bad hyperparameter, in the words that torch uses.
  void check(Options options) const;
  /// The same for saved options, whose learning rate a schedule may have taken below zero.
  void check_saved(Options options) const;
};

std::span<const RuleRow> rule_table();
const RuleRow& rule_named(std::string_view name);

}  // namespace shardine::detail
