#include "optim/backward_steps.h"
#include "optim/cpu/kernels.h"
#include "optim/state.h"
#include "rule.h"
#include "tensors.h"

namespace shardine::python {

void bind_optimizer(py::module_& module) {
  py::class_<detail::Unscaling>(module, "Unscaling").def(py::init());
  py::class_<Rule> rule(module, "Rule");
  rule.def(py::init<const std::string&>());
  bind_rule_options(rule);
  bind_rule_step(rule);
  bind_rule_loading(module, rule);
  using detail::BackwardSteps;
  py::class_<BackwardSteps, std::shared_ptr<BackwardSteps>>(module, "BackwardSteps")
      .def(py::init())
      .def_static("exist", &BackwardSteps::exist)
      .def_static("note_scaled", &BackwardSteps::note_scaled)
      .def("run",
           [](BackwardSteps& self, size_t position, size_t group, std::vector<double> options,
              bool clips, const py::function& step) {
             self.run({position, group, std::move(options), clips}, [&] { step(); });
           })
      .def("close", &BackwardSteps::close)
      .def("has_stepped", &BackwardSteps::has_stepped)
      .def("refuse_half_step", &BackwardSteps::refuse_half_step)
      .def("reset", &BackwardSteps::reset);
  module.def("refuse_clipping_in_backward", [] { detail::refuse_clipping_in_backward(); });
  module.def("factor_state_names", &detail::factor_state_names);
  module.def("scalar_state_names", &detail::scalar_state_names);
  module.def("rule_names", [] {
    py::list names;
    for (const detail::RuleRow& row : detail::rule_table()) {
      names.append(row.traits.name);
    }
    return names;
  });
  module.def("forget_master",
             [](py::handle parameter) { detail::forget_master(Lender().local(parameter)); });
  module.def("drop_gradients", [](const py::iterable& parameters) {
    for (const py::handle parameter : parameters) {
      const at::Tensor dropped = std::exchange(tensor_of(parameter).mutable_grad(), {});
    }
  });
  module.def("instruction_set", [] { return detail::best_kernels().instruction_set; });
}

}  // namespace shardine::python
