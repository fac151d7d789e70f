#include "tensors.h"

#include "base/text.h"
#include "compat/attributes.h"
#include "compat/tensor.h"

#include <shardine/error.h>

namespace shardine::python {

const at::Tensor& tensor_of(py::handle object) {
  if (!THPVariable_CheckExact(object.ptr()) &&
      !PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass))) {
    throw py::type_error(detail::error_text("optim", "expected a tensor, got ",
                                            Py_TYPE(object.ptr())->tp_name, "."));
  }
  return THPVariable_Unpack(object.ptr());
}

py::object local_object(py::handle tensor) {
  static PyObject* const name = interned(detail::attribute::kLocalTensor);
  return !THPVariable_CheckExact(tensor.ptr()) && detail::is_python_subclass(tensor_of(tensor))
             ? py::getattr(tensor, name, py::handle())
             : py::object();
}

py::object dtensor_helpers() { return py::module_::import("shardine._dtensor"); }

Lender::Shelf& Lender::shelf_of_thread() {
  thread_local Shelf shelf;
  return shelf;
}

Lender::~Lender() {
  while (shelf_.gradient_count > first_gradient_) {
    shelf_.gradients[--shelf_.gradient_count].reset();
  }
  while (shelf_.objects.size() > first_object_) {
    const py::handle last = shelf_.objects.back();
    shelf_.objects.pop_back();
    last.dec_ref();
  }
}

const at::Tensor& Lender::keep(const at::Tensor& gradient) {
  if (shelf_.gradient_count == shelf_.gradients.size()) {
    shelf_.gradients.emplace_back();
  }
  return shelf_.gradients[shelf_.gradient_count++] = gradient;
}

const at::Tensor& Lender::local(py::handle tensor) {
  const py::object rows = local_object(tensor);
  return tensor_of(shelf_.objects.emplace_back(rows ? py::handle(rows) : tensor).inc_ref());
}

const at::Tensor& Lender::local_gradient(py::handle parameter) {
  static PyObject* const spec = interned(detail::attribute::kSpec);
  static PyObject* const placements = interned("placements");
  const at::Tensor& tensor = tensor_of(shelf_.objects.emplace_back(parameter).inc_ref());
  // Unlike grad(), this does not warn for a tensor that is no leaf.
  const at::Tensor& gradient = tensor.mutable_grad();
  if (!gradient.defined() || !local_object(parameter)) {
    return keep(gradient);
  }
  py::object wrapper = py::cast(gradient);
  if (!local_object(wrapper)) {
    throw Error(detail::error_text(
        "optim", "a gradient is not reduced yet: it is this rank's own, of the full tensor. Run a ",
        "backward with gradient sync on before clipping or stepping."));
  }
  const py::object own = wrapper.attr(spec);
  const py::object expected = parameter.attr(spec);
  if (!own.is(expected) && !own.attr(placements).equal(expected.attr(placements))) {
    wrapper = dtensor_helpers().attr("align_gradient")(parameter);
  }
  return local(wrapper);
}

void Lender::add_gradient(detail::Gradients& gradients, py::handle parameter) {
  const bool is_distributed = static_cast<bool>(local_object(parameter));
  if (is_distributed) {
    const py::object spec = parameter.attr(detail::attribute::kSpec);
    py::object mesh = spec.attr("mesh");
    py::object placements = spec.attr("placements");
    if (!mesh.is(last_mesh_) || !placements.equal(last_placements_)) {
      const auto [group, counts, stages] =
          dtensor_helpers()
              .attr("holders_of")(parameter)
              .cast<std::tuple<Group, bool, std::optional<Group>>>();
      last_holders_ = {group, counts};
      if (stages) {
        gradients.set_stages(*stages);
      }
      last_mesh_ = std::move(mesh);
      last_placements_ = std::move(placements);
    }
  }
  gradients.add(local_gradient(parameter), tensor_of(parameter),
                is_distributed ? &last_holders_.first : nullptr,
                !is_distributed || last_holders_.second);
}

}  // namespace shardine::python
