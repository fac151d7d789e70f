#pragma once

// Any rule's options as a flat list of numbers, and back, so that most code needs no template. A
// pair takes two places, a flag is 0 or 1, and an absent value is NaN.

#include <shardine/optim/rule.h>

#include <array>
#include <cmath>
#include <limits>
#include <optional>
#include <span>
#include <type_traits>
#include <vector>

namespace shardine::detail {

/// Visits the rule's own options, and then those that all rules have.
void each_option(auto& options, const auto& visit) {
  options.each(visit);
  visit("maximize", options.maximize, optim::rules::kAny);
  visit("max_grad_norm", options.max_grad_norm, optim::rules::kNotNegative);
  visit("master_weights", options.master_weights, optim::rules::kAny);
  visit("foreach", options.foreach, optim::rules::kAny);
  visit("differentiable", options.differentiable, optim::rules::kAny);
}

template <typename Options>
std::vector<double> flatten_options(Options options) {
  std::vector<double> values;
  each_option(options, [&](const char* /*name*/, const auto& field, const auto& /*bound*/) {
    if constexpr (requires { field.size(); }) {
      values.insert(values.end(), field.begin(), field.end());
    } else if constexpr (requires { field.has_value(); }) {
      values.push_back(field.has_value() ? static_cast<double>(*field)
                                         : std::numeric_limits<double>::quiet_NaN());
    } else {
      values.push_back(static_cast<double>(field));
    }
  });
  return values;
}

template <typename Options, typename Number>
Options unflatten_options(std::span<const Number> values) {
  using optim::rules::value_of;
  Options options;
  auto next = values.begin();
  each_option(options,
              [&]<typename Field>(const char* /*name*/, Field& field, const auto& /*bound*/) {
                const Number& value = *next++;
                if constexpr (std::is_same_v<Field, Number>) {
                  field = value;
                } else if constexpr (std::is_same_v<Field, std::array<Number, 2>>) {
                  field = {value, *next++};
                } else if constexpr (std::is_same_v<Field, bool>) {
                  field = value_of(value) != 0;
                } else if (!std::isnan(value_of(value))) {
                  field = static_cast<typename Field::value_type>(value_of(value));
                }
              });
  return options;
}

}  // namespace shardine::detail
