// See Note [Step counts].

#include "comm/communicator.h"
#include "comm/step_count.h"
#include "tensors.h"

namespace shardine::python {
namespace {

/// `parameters` are sharded over the group. `state` is the optimizer's.
void begin_step(const Group& group, const py::list& parameters, const py::dict& state) {
  std::vector<const at::Tensor*> tensors;
  tensors.reserve(parameters.size());
  py::handle with_gradient;
  for (const py::handle parameter : parameters) {
    const at::Tensor& tensor = *tensors.emplace_back(&tensor_of(parameter));
    if (!with_gradient && tensor.mutable_grad().defined()) {
      with_gradient = parameter;
    }
  }
  for (const auto [parameter, own] : state) {
    for (const auto [key, value] :
         py::isinstance<py::dict>(own) ? own.cast<py::dict>() : py::dict()) {
      if (THPVariable_Check(value.ptr())) {
        tensors.push_back(&tensor_of(value));
      }
    }
  }
  const py::object shard = local_object(with_gradient ? with_gradient : py::handle(parameters[0]));
  group.communicator().steps().begin_step(tensor_of(shard), tensors,
                                          static_cast<bool>(with_gradient));
}

}  // namespace

void bind_steps(py::module_& module) {
  module.def("begin_step", &begin_step);
  module.def("finish_step", [](const Group& group) { group.communicator().steps().finish_step(); });
  module.def("note_load", [](const Group& group, const at::Tensor& shard) {
    group.communicator().steps().note_load(shard);
  });
}

}  // namespace shardine::python
