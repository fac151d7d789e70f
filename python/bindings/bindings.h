#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

namespace shardine::python {

namespace py = pybind11;

void bind_group(py::module_& module);
void bind_policy(py::module_& module);
void bind_sharding(py::module_& module);
void bind_optimizer(py::module_& module);
void bind_gradients(py::module_& module);
void bind_steps(py::module_& module);
void bind_parameter(py::module_& module);
void bind_unit(py::module_& module);
void bind_summary(py::module_& module);
void bind_checkpoint(py::module_& module);
void bind_remote_store(py::module_& module);
void bind_weights(py::module_& module);
void bind_parity(py::module_& module);

/// Lets other Python threads run while a call computes or waits.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

/// A string for dictionary lookups on a hot path. It is never freed.
inline PyObject* interned(const char* text) { return PyUnicode_InternFromString(text); }

/// Null if the key is missing. The reference is borrowed.
inline py::handle find_in(py::handle dict, py::handle key) {
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (value == nullptr && PyErr_Occurred() != nullptr) {
    throw py::error_already_set();
  }
  return value;
}

}  // namespace shardine::python
