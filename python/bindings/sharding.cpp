#include "bindings.h"
#include "engine/buffer_snapshot.h"
#include "frontend/choose_units.h"
#include "frontend/distribute.h"
#include "frontend/pick_accelerator.h"

#include <pybind11/functional.h>

namespace shardine::python {
namespace {

using detail::Origin;
using detail::Policy;

// Python keeps an outline as tuples. Were it kept as a C++ object, a traceback that holds it would
// hold its tensors, and `Module.to` could not swap them.
using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;
using EarlierTuple = std::pair<Policy, std::optional<Origin>>;
using ParameterTuple = std::tuple<std::string, at::Tensor, Policy, std::optional<EarlierTuple>>;
using ModelTuple = std::tuple<Group, Policy, std::vector<ParameterTuple>, NamedTensors>;

std::vector<detail::NamedTensor> named_tensors(const NamedTensors& pairs) {
  std::vector<detail::NamedTensor> tensors;
  tensors.reserve(pairs.size());
  for (const auto& [name, tensor] : pairs) {
    tensors.push_back({name, tensor});
  }
  return tensors;
}

detail::ModelOutline model_outline(const ModelTuple& tuple) {
  const auto& [group, model_policy, parameters, buffers] = tuple;
  detail::ModelOutline model{
      .group = group, .policy = model_policy, .parameters = {}, .buffers = named_tensors(buffers)};
  for (const auto& [name, tensor, policy, earlier] : parameters) {
    model.parameters.push_back({.name = name, .tensor = tensor, .policy = policy});
    if (earlier) {
      model.parameters.back().earlier =
          detail::ParameterOutline::Earlier{.policy = earlier->first, .origin = earlier->second};
    }
  }
  return model;
}

void distribute_outline(const ModelTuple& model,
                        const std::function<at::Tensor(at::Tensor)>& first_value,
                        const std::function<void(at::Tensor, at::Tensor, Policy)>& take_over) {
  const auto take_over_outline = [&](const detail::ParameterOutline& parameter, at::Tensor shard) {
    take_over(parameter.tensor, std::move(shard), parameter.policy);
  };
  detail::distribute_model(model_outline(model),
                           {.first_value = std::cref(first_value), .take_over = take_over_outline});
}

}  // namespace

void bind_sharding(py::module_& module) {
  py::class_<Origin>(module, "Origin").def(py::init<const at::Tensor&>());
  module.def("fail_sharding", [](const Group& group, const std::string& cause) {
    group.communicator().fail(detail::sharding_site(), cause);
  });
  module.def(
      "pick_accelerator",
      [](const Group& group, at::Device wanted, const std::vector<at::Device>& hints) {
        detail::pick_accelerator(group, wanted, hints);
      },
      WithoutGil());
  module.def(
      "check_model", [](const ModelTuple& model) { return check_model(model_outline(model)); },
      WithoutGil());
  module.def("distribute_model", &distribute_outline, WithoutGil());
  module.def(
      "share_buffers",
      [](const Group& group, const NamedTensors& buffers, at::Device device) {
        detail::share_buffers(group, named_tensors(buffers), device);
      },
      WithoutGil());

  py::class_<detail::ModuleFacts>(module, "ModuleFacts")
      .def(py::init<std::string, int64_t, bool, bool, bool, bool, bool, std::vector<size_t>>(),
           py::kw_only(), py::arg("type"), py::arg("own_bytes"), py::arg("has_forward"),
           py::arg("is_container"), py::arg("is_named_as_block"), py::arg("is_read_by_others"),
           py::arg("is_unit"), py::arg("children"));
  module.def("choose_units", &detail::choose_units);
  module.def("refuse_recompute_without_units", &detail::refuse_recompute_without_units);

  py::class_<detail::BufferSnapshot>(module, "BufferSnapshot")
      .def(py::init<const NamedTensors&>())
      .def("drop_unchanged", &detail::BufferSnapshot::drop_unchanged)
      .def("restore", &detail::BufferSnapshot::restore);
}

}  // namespace shardine::python
