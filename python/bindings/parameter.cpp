#include "engine/parameter/parameter.h"

#include "device/host_memory.h"
#include "device/memory.h"
#include "device/uploads.h"
#include "engine/parameter/unfilled.h"
#include "module_binding.h"

#include <pybind11/functional.h>

namespace shardine::python {
namespace {

ModuleBinding& binding_of(const detail::Parameter& parameter) {
  return dynamic_cast<ModuleBinding&>(parameter.binding());
}

}  // namespace

void bind_parameter(py::module_& module) {
  using detail::CustomCollectives;
  using detail::Parameter;
  using detail::ParameterOptions;
  py::class_<CustomCollectives, std::shared_ptr<CustomCollectives>>(module, "CustomCollectives")
      .def(py::init<CustomCollectives::Allocate, CustomCollectives::Transfer,
                    CustomCollectives::Allocate, CustomCollectives::Transfer,
                    CustomCollectives::InPlace, CustomCollectives::InPlace>(),
           py::kw_only(), py::arg("allocate_for_all_gather") = py::none(),
           py::arg("all_gather") = py::none(), py::arg("allocate_for_reduce_scatter") = py::none(),
           py::arg("reduce_scatter") = py::none(), py::arg("all_reduce") = py::none(),
           py::arg("after_reduction") = py::none());
  py::class_<ParameterOptions>(module, "ParameterOptions")
      .def_readwrite("requires_all_reduce", &ParameterOptions::requires_all_reduce)
      .def_readwrite("is_last_backward", &ParameterOptions::is_last_backward)
      .def_property("custom", nullptr,
                    [](ParameterOptions& self, std::shared_ptr<CustomCollectives> custom) {
                      self.custom = std::move(custom);
                    })
      .def_readwrite("syncs_gradient", &ParameterOptions::syncs_gradient)
      .def_readwrite("gradient_divisor", &ParameterOptions::gradient_divisor)
      .def_readwrite("sharded_at", &ParameterOptions::sharded_at)
      .def_readwrite("steps_in_backward", &ParameterOptions::steps_in_backward)
      .def_readwrite("is_payload", &ParameterOptions::is_payload)
      .def_readwrite("is_renormed", &ParameterOptions::is_renormed)
      .def_readwrite("may_be_unfilled", &ParameterOptions::may_be_unfilled);
  py::class_<Parameter, std::shared_ptr<Parameter>>(module, "Parameter")
      .def(py::init([](const detail::Policy& policy, const std::vector<int64_t>& shape,
                       const py::object& handle, const py::object& unsharded,
                       const py::object& idle_class, const py::object& presenter) {
        auto parameter = std::make_shared<Parameter>(
            "", shape, policy, tensor_of(unsharded),
            std::make_unique<ModuleBinding>(handle, unsharded, idle_class, presenter));
        parameter->options().awaits_uploads = true;
        return parameter;
      }))
      .def("rename", &Parameter::rename)
      .def("add_slot",
           [](const Parameter& self, py::dict parameters, py::object key) {
             binding_of(self).add_slot(std::move(parameters), std::move(key));
           })
      .def_property_readonly("presented",
                             [](const Parameter& self) { return binding_of(self).presented(); })
      .def("watch_old_views",
           [](Parameter& self, const at::Tensor& original) {
             self.watch_old_views(detail::OldViews(original, self.binding().handle()));
           })
      .def_property_readonly("is_readable",
                             [](const Parameter& self) {
                               return self.unsharded().residency() >=
                                      detail::Residency::kKeptReadable;
                             })
      .def_property_readonly("is_delivering", &Parameter::is_delivering)
      .def_property_readonly("options",
                             [](Parameter& self) -> ParameterOptions& { return self.options(); });
  module.def("return_freed_memory", &detail::return_freed_memory, WithoutGil());
  module.def("await_uploads", &detail::await_uploads);
  module.def("with_reduced_gradients",
             [](const detail::ParameterList& parameters, const py::function& action) {
               detail::with_reduced_gradients(parameters, [&] { action(); });
             });
  module.def("free_device_memory", [](const detail::ParameterList& parameters) {
    std::ranges::for_each(parameters, &detail::Parameter::free_device_memory);
  });
  module.def("mark_unfilled", &detail::mark_unfilled);
  module.def("is_unfilled", &detail::is_unfilled);
}

}  // namespace shardine::python
