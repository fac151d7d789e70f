// See Note [Step counts].

#include "comm/communicator.h"
#include "comm/step_count.h"
#include "tensors.h"

namespace shardine::python {
namespace {

/// `parameters` are sharded over the group. `state` is the optimizer's.
void begin_step(const Group& group, const py::list& parameters, const py::dict& state) {
  std::vector<const at::Tensor*> with_gradients;
  py::handle first = parameters[0];
  for (const py::handle parameter : parameters) {
    if (const at::Tensor& tensor = tensor_of(parameter); tensor.mutable_grad().defined()) {
      first = with_gradients.empty() ? parameter : first;
      with_gradients.push_back(&tensor);
    }
  }
  std::vector<const at::Tensor*> tensors;
  for (const auto [parameter, own] : state) {
    for (const auto [key, value] :
         py::isinstance<py::dict>(own) ? own.cast<py::dict>() : py::dict()) {
      if (THPVariable_Check(value.ptr())) {
        tensors.push_back(&tensor_of(value));
      }
    }
  }
  group.communicator().steps().begin_step(tensor_of(local_object(first)), with_gradients, tensors);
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
