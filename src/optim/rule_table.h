#pragma once

#include "optim/update.h"

#include <shardine/optim/rule.h>

#include <span>
#include <string_view>
#include <vector>

namespace shardine::detail {

class Value;

struct Field {
  enum class Kind : uint8_t {
    kNumber,
    kCount,
    kPair,
    kPairWithOptionalFirst,
    kTriple,
    kFlag,
    kOptionalNumber,
    kOptionalFlag,
    kOptionalDtype,
    kOptionalChoice,  ///< among `bound.choices`
  };

  const char* name;
  Kind kind;
  optim::rules::Bound bound;
  size_t offset;  ///< in the flat options

  [[nodiscard]] bool is_optional() const { return kind >= Kind::kOptionalNumber; }
  /// Whether its member with that index may be absent.
  [[nodiscard]] bool may_lack(size_t index) const {
    return is_optional() || (kind == Kind::kPairWithOptionalFirst && index == 0);
  }
  [[nodiscard]] bool is_flag() const { return kind == Kind::kFlag || kind == Kind::kOptionalFlag; }
  [[nodiscard]] size_t width() const {
    if (kind == Kind::kTriple) {
      return 3;
    }
    return kind == Kind::kPair || kind == Kind::kPairWithOptionalFirst ? 2 : 1;
  }
  /// The number of a choice. Throws `std::invalid_argument` if there is none of that name.
  [[nodiscard]] double choice_named(std::string_view choice) const;
};

/// What a group's options mean for a step.
struct Plan {
  optim::rules::Initial initial;
  bool maximize = false;
  std::optional<double> max_grad_norm;
  bool master_weights = false;
  std::optional<at::ScalarType> state_dtype;
  bool stochastic_rounding = false;
  bool step_in_backward = false;
  std::optional<bool> foreach;
  bool differentiable = false;

  /// Whether the step may round at random. See Note [Small state].
  [[nodiscard]] bool is_small() const {
    return stochastic_rounding || (state_dtype && state_dtype != at::kFloat);
  }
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
