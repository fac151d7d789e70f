#pragma once

// torch.optim keeps options and state in dictionaries that users may edit at any time. So each step
// reads them afresh, and C++ keeps nothing.

#include "bindings.h"
#include "optim/state.h"
#include "optim/state_spec.h"
#include "optim/step.h"

namespace shardine::python {

/// An update rule, with the keys that its state has in those dictionaries.
struct Rule {
  explicit Rule(const std::string& name);

  [[nodiscard]] detail::Plan plan_of(py::handle group) const;

  const detail::RuleRow& row;
  std::vector<detail::StateKey> keys;
  std::vector<PyObject*> key_names;
};

py::object default_of(const Rule& rule, const detail::Field& field);

using Sharding = std::pair<detail::ShardSpec, Group>;

/// Nothing for a plain tensor.
std::optional<Sharding> sharding_of(py::handle tensor);
const detail::ShardSpec* spec_in(const std::optional<Sharding>& sharding);

/// A local tensor of a parameter's state as Python has it: a DTensor, if it is sharded.
py::object presented(const detail::StateKey& key, const at::Tensor& tensor, py::handle parameter);

/// Each adds its methods to the class.
void bind_rule_options(py::class_<Rule>& rule);
void bind_rule_step(py::class_<Rule>& rule);
void bind_rule_loading(py::module_& module, py::class_<Rule>& rule);

}  // namespace shardine::python
