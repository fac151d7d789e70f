#include "optim/rule_table.h"

#include "base/text.h"
#include "optim/aten/value.h"

#include <shardine/detail/options.h>
#include <shardine/optim/rules.h>

#include <algorithm>
#include <charconv>
#include <new>
#include <stdexcept>

namespace shardine::detail {
namespace {

namespace rules = optim::rules;

/// A number as Python prints a float.
std::string printed(double number) {
  std::array<char, 32> digits{};
  const std::string text(digits.data(),
                         std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

const char* printed(const char* text) { return text; }

template <typename T>
constexpr Field::Kind kind_of() {
  if constexpr (std::is_same_v<T, double>) {
    return Field::Kind::kNumber;
  } else if constexpr (std::is_same_v<T, bool>) {
    return Field::Kind::kFlag;
  } else if constexpr (std::is_same_v<T, std::optional<double>>) {
    return Field::Kind::kOptionalNumber;
  } else if constexpr (std::is_same_v<T, std::optional<bool>>) {
    return Field::Kind::kOptionalFlag;
  } else if constexpr (std::is_same_v<T, int>) {
    return Field::Kind::kCount;
  } else if constexpr (std::is_same_v<T, std::optional<at::ScalarType>>) {
    return Field::Kind::kOptionalDtype;
  } else if constexpr (requires(T field) { field.has_value(); }) {
    return Field::Kind::kOptionalChoice;
  } else if constexpr (requires(T field) { field.second; }) {
    return Field::Kind::kPairWithOptionalFirst;
  } else {
    return std::tuple_size_v<T> == 2 ? Field::Kind::kPair : Field::Kind::kTriple;
  }
}

/// Why a rule's state cannot have that dtype, or nothing.
std::string objection_to(at::ScalarType dtype, const rules::Traits& traits) {
  if (dtype != at::kFloat && dtype != at::kBFloat16 && dtype != at::kChar) {
    return "it must be float32, bfloat16 or int8";
  }
  for (size_t i = 0; i < kMostState && traits.state[i] != nullptr && dtype != at::kFloat; ++i) {
    const rules::Content content = traits.contents[i];
    if (content >= rules::Content::kRowFactor) {
      return "its state is only a row and a column of each matrix, and small already";
    }
    if (content == rules::Content::kWeights) {
      return c10::str("'", traits.state[i], "' holds weights, which need all their precision");
    }
    if (content == rules::Content::kOther && dtype == at::kChar) {
      return c10::str("'", traits.state[i], "' is no decaying average, so errors of 8 bits would ",
                      "pile up in it. Use bfloat16");
    }
  }
  return {};
}

/// Of the options that all rules have.
void check_common(const rules::Traits& traits, const Plan& plan) {
  const auto refuse_if = [&](bool is_wrong, const auto&... why) {
    if (is_wrong) {
      throw std::invalid_argument(error_text("optim", traits.name, ": ", why..., "."));
    }
  };
  if (plan.state_dtype) {
    const std::string objection = objection_to(*plan.state_dtype, traits);
    refuse_if(!objection.empty(), "state_dtype cannot be ", *plan.state_dtype, ": ", objection);
  }
  refuse_if(plan.stochastic_rounding && plan.master_weights,
            "stochastic_rounding takes the place of master_weights. Choose one");
  refuse_if(plan.differentiable && (plan.state_dtype || plan.stochastic_rounding ||
                                    plan.step_in_backward || traits.is_matrix_rule),
            "differentiable=True needs an element-wise rule without state_dtype, ",
            "stochastic_rounding and step_in_backward");
  refuse_if(plan.step_in_backward && plan.max_grad_norm, "step_in_backward cannot go with ",
            "max_grad_norm, which needs all gradients before the first update");
  refuse_if(plan.step_in_backward && traits.is_matrix_rule, "step_in_backward cannot go with a ",
            "rule that needs full matrices, since ranks exchange those after the backward");
}

template <template <typename> typename Rule>
struct Erased {
  using Host = Rule<double>;
  using Options = typename Host::Options;
  static_assert(sizeof(Host) <= sizeof(Update::coefficients) && std::is_trivially_copyable_v<Host>,
                "A rule's members must be plain numbers and flags that fit Update::coefficients.");

  static Plan plan(std::span<const double> values) {
    const auto options = unflatten_options<Options>(values);
    return {.initial = Host::initial(options),
            .maximize = options.maximize,
            .max_grad_norm = options.max_grad_norm,
            .master_weights = options.master_weights,
            .state_dtype = options.state_dtype,
            .stochastic_rounding = options.stochastic_rounding,
            .step_in_backward = options.step_in_backward,
            .foreach = options.foreach,
            .differentiable = options.differentiable};
  }

  static void check_together(std::span<const double> values) {
    [[maybe_unused]] const auto refuse = [](const auto&... parts) {
      throw std::invalid_argument(
          error_text("optim", Host::kTraits.name, ": ", printed(parts)..., "."));
    };
    if constexpr (requires(Options options) { options.check(refuse); }) {
      unflatten_options<Options>(values).check(refuse);
    }
  }

  static rules::Progress prepare(Update& update) {
    rules::Progress progress = update.progress;
    new (update.coefficients.data())
        Host(unflatten_options<Options, double>(update.settings->values), progress);
    return progress;
  }

  static bool update_tensors(std::span<const Value> values, rules::ProgressOf<Value>& progress,
                             Value& param, const Value& grad, rules::State<Value>& state) {
    const auto options = unflatten_options<typename Rule<Value>::Options>(values);
    if constexpr (requires { Rule<Value>(options, progress); }) {
      Rule<Value>(options, progress).update(param, grad, state);
      return true;
    } else {
      rules::Progress numbers{progress.step, {}, progress.has_new_state};
      std::ranges::transform(progress.scalars, numbers.scalars.begin(),
                             [](const Value& scalar) { return value_of(scalar); });
      Rule<Value>(options, numbers).update(param, grad, state);
      return false;
    }
  }

  static RuleRow row(size_t index) {
    std::vector<Field> fields;
    Options options;
    each_option(
        options, [&]<typename T>(const char* name, const T& /*value*/, const rules::Bound& bound) {
          fields.push_back(
              {.name = name,
               .kind = kind_of<T>(),
               .bound = bound,
               .offset = fields.empty() ? 0 : fields.back().offset + fields.back().width()});
        });
    return {index, Host::kTraits,  std::move(fields), flatten_options(options),
            plan,  check_together, prepare,           update_tensors};
  }
};

void check_bound(const RuleRow& rule, const Field& field, size_t index, double value) {
  const rules::Bound& bound = field.bound;
  if (value >= bound.low && (bound.excludes_high ? value < bound.high : value <= bound.high)) {
    return;
  }
  throw std::invalid_argument(error_text(
      "optim", rule.traits.name, ": Invalid ",
      bound.label != nullptr ? bound.label : c10::str(field.name, " value"),
      field.width() > 1 ? c10::str(" at index ", index) : "", ": ", printed(value),
      ". It must lie in [", bound.low, ", ", bound.high, bound.excludes_high ? ")." : "]."));
}

}  // namespace

double Field::choice_named(std::string_view choice) const {
  std::string all;
  for (size_t index = 0; bound.choices[index] != nullptr; ++index) {
    if (choice == bound.choices[index]) {
      return static_cast<double>(index);
    }
    all += c10::str("'", bound.choices[index], "', ");
  }
  throw std::invalid_argument(
      error_text("optim", name, " must be ", all, "or none, got '", choice, "'."));
}

size_t RuleRow::offset_of(std::string_view name) const {
  return std::ranges::find(fields, name, &Field::name)->offset;
}

void RuleRow::check(Options options) const {
  for (const Field& field : fields) {
    for (size_t index = 0; index < field.width(); ++index) {
      const double value = options[field.offset + index];
      if (std::isfinite(field.bound.low) && !(field.may_lack(index) && std::isnan(value))) {
        check_bound(*this, field, index, value);
      }
    }
  }
  check_together(options);
  check_common(traits, plan(options));
}

void RuleRow::check_saved(Options options) const {
  std::vector<double> values(options.begin(), options.end());
  double& lr = values[offset_of("lr")];
  lr = std::abs(lr);
  check(values);
}

std::span<const RuleRow> rule_table() {
  static const std::vector<RuleRow> table = [] {
    std::vector<RuleRow> rows;
#define SHARDINE_ROW(Name) rows.push_back(Erased<rules::Name>::row(rows.size()));
    SHARDINE_RULES(SHARDINE_ROW)
#undef SHARDINE_ROW
    return rows;
  }();
  return table;
}

const RuleRow& rule_named(std::string_view name) {
  for (const RuleRow& rule : rule_table()) {
    if (name == rule.traits.name) {
      return rule;
    }
  }
  throw std::invalid_argument(error_text("optim", "there is no rule named '", name, "'."));
}

}  // namespace shardine::detail
