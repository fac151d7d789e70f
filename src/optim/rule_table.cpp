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
  } else {
    return Field::Kind::kPair;
  }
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

size_t RuleRow::offset_of(std::string_view name) const {
  return std::ranges::find(fields, name, &Field::name)->offset;
}

void RuleRow::check(Options options) const {
  for (const Field& field : fields) {
    for (size_t index = 0; index < field.width(); ++index) {
      const double value = options[field.offset + index];
      if (std::isfinite(field.bound.low) && !(field.is_optional() && std::isnan(value))) {
        check_bound(*this, field, index, value);
      }
    }
  }
  check_together(options);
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
