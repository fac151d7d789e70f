#pragma once

#include "bindings.h"
#include "optim/rule_table.h"

namespace shardine::python {

/// The options in one of torch.optim's parameter groups. Checks their types, not their values.
detail::Settings read_settings(const detail::RuleRow& rule, py::handle group);

/// The parameter group of any optimizer after a load. The values stay the same Python objects.
py::dict loaded_group(const py::dict& present, const py::dict& saved);

}  // namespace shardine::python
