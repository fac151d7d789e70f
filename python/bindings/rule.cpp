#include "rule.h"

#include "base/text.h"
#include "optim/aten/codec.h"
#include "settings.h"
#include "tensors.h"

#include <cmath>

namespace shardine::python {
namespace {

using detail::Field;

/// Every option with its default: the rule's own, and then those that all rules have.
py::dict default_options(const Rule& rule) {
  py::dict defaults;
  for (const Field& field : rule.row.fields) {
    defaults[field.name] = default_of(rule, field);
  }
  return defaults;
}

void check_options(const Rule& rule, const py::dict& group) {
  rule.row.check(read_settings(rule.row, group).values);
}

std::vector<double> option_values(const Rule& rule, const py::dict& group) {
  return read_settings(rule.row, group).values;
}

/// Throws if the group's options do not suit this parameter.
void check_parameter(const Rule& rule, const py::dict& group, const std::string& name,
                     py::handle parameter) {
  const detail::Plan plan = rule.plan_of(group);
  if (!detail::needs_spec(rule.row, plan) && !plan.state_dtype) {
    return;
  }
  const std::optional<Sharding> sharding = sharding_of(parameter);
  const std::string why =
      detail::objection_to_parameter(rule.row, plan, Lender().local(parameter), spec_in(sharding));
  if (!why.empty()) {
    throw std::invalid_argument(
        detail::error_text("optim", rule.row.traits.name, ": ", name, " ", why, "."));
  }
}

std::string_view slowest_implementation(const Rule& rule, const py::list& groups) {
  auto slowest = detail::Implementation::kFused;
  Lender lender;
  for (const py::handle group : groups) {
    const detail::Plan plan = rule.plan_of(group);
    for (const py::handle parameter : group["params"]) {
      slowest = std::max(slowest, detail::implementation_for(plan, lender.local(parameter)));
    }
  }
  return detail::name_of(slowest);
}

}  // namespace

Rule::Rule(const std::string& name) : row(detail::rule_named(name)), keys(detail::state_keys(row)) {
  for (const detail::StateKey& key : keys) {
    key_names.push_back(interned(key.name.c_str()));
  }
}

detail::Plan Rule::plan_of(py::handle group) const {
  return row.plan(read_settings(row, group).values);
}

py::object default_of(const Rule& rule, const Field& field) {
  py::list members;
  for (const double value : std::span(rule.row.defaults).subspan(field.offset, field.width())) {
    if (std::isnan(value)) {
      members.append(py::none());
    } else if (field.kind == Field::Kind::kCount) {
      members.append(static_cast<int64_t>(value));
    } else {
      members.append(field.is_flag() ? py::cast(value != 0) : py::cast(value));
    }
  }
  return field.width() > 1 ? py::object(py::tuple(members)) : members[0];
}

std::optional<Sharding> sharding_of(py::handle tensor) {
  return local_object(tensor)
             ? std::optional(dtensor_helpers().attr("sharding_of")(tensor).cast<Sharding>())
             : std::nullopt;
}

const detail::ShardSpec* spec_in(const std::optional<Sharding>& sharding) {
  return sharding ? &sharding->first : nullptr;
}

py::object presented(const detail::StateKey& key, const at::Tensor& tensor, py::handle parameter) {
  if (key.kind == detail::StateKey::Kind::kScales) {
    if (const std::optional<Sharding> sharding = sharding_of(parameter)) {
      return dtensor_helpers().attr("wrap_beside")(
          tensor, detail::spec_of_scales(sharding->first).shape().vec(), parameter);
    }
  }
  return key.is_shaped() && local_object(parameter)
             ? dtensor_helpers().attr("wrap_like")(tensor, parameter)
             : py::cast(tensor);
}

void bind_rule_options(py::class_<Rule>& rule) {
  rule.def("defaults", &default_options)
      .def("check", &check_options)
      .def("values", &option_values)
      .def("check_parameter", &check_parameter)
      .def("implementation", &slowest_implementation);
}

}  // namespace shardine::python
