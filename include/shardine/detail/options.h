#pragma once

// Any rule's options as a flat list of numbers, and back, so that most code needs no template. A
// tuple takes a place for each member, a flag is 0 or 1, an enumeration is its number, and an
// absent value is NaN.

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
  visit("state_dtype", options.state_dtype, optim::rules::kAny);
  visit("stochastic_rounding", options.stochastic_rounding, optim::rules::kAny);
  visit("step_in_backward", options.step_in_backward, optim::rules::kAny);
  visit("foreach", options.foreach, optim::rules::kAny);
  visit("differentiable", options.differentiable, optim::rules::kAny);
}

/// Visits each place of an option in the flat list.
void each_place(auto& field, const auto& visit) {
  if constexpr (requires { field.size(); }) {
    for (auto& member : field) {
      visit(member);
    }
  } else if constexpr (requires { field.second; }) {
    visit(field.first);
    visit(field.second);
  } else {
    visit(field);
  }
}

template <typename Options>
std::vector<double> flatten_options(Options options) {
  std::vector<double> values;
  const auto add = [&](const auto& place) {
    if constexpr (requires { place.has_value(); }) {
      values.push_back(place.has_value() ? static_cast<double>(*place)
                                         : std::numeric_limits<double>::quiet_NaN());
    } else {
      values.push_back(static_cast<double>(place));
    }
  };
  each_option(options, [&](const char* /*name*/, const auto& field, const auto& /*bound*/) {
    each_place(field, add);
  });
  return values;
}

template <typename Options, typename Number>
Options unflatten_options(std::span<const Number> values) {
  using optim::rules::value_of;
  Options options;
  auto next = values.begin();
  const auto take = [&]<typename Place>(Place& place) {
    const Number& value = *next++;
    if constexpr (std::is_same_v<Place, Number>) {
      place = value;
    } else if constexpr (std::is_arithmetic_v<Place>) {
      place = static_cast<Place>(value_of(value));
    } else if (!std::isnan(value_of(value))) {
      place = static_cast<typename Place::value_type>(value_of(value));
    }
  };
  each_option(options, [&](const char* /*name*/, auto& field, const auto& /*bound*/) {
    each_place(field, take);
  });
  return options;
}

}  // namespace shardine::detail
