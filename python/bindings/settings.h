#pragma once

#include "bindings.h"
#include "optim/rule_table.h"

namespace shardine::python {

/// The options in one of torch.optim's parameter groups. Checks their types, not their values.
detail::Settings read_settings(const detail::RuleRow& rule, py::handle group);

}  // namespace shardine::python
