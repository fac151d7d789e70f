#include "base/text.h"
#include "bindings.h"
#include "compat/hook_errors.h"
#include "compat/python_error.h"

#include <shardine/error.h>

namespace shardine::python {
namespace {

/// It is never freed.
PyObject* peer_error_type() {
  static PyObject* const type = PyErr_NewExceptionWithDoc(
      "shardine.PeerError", "Another rank failed, died or was late.", PyExc_RuntimeError, nullptr);
  return type;
}

void set_error(PyObject* type, std::string_view text) {
  // Text from another rank may have been cut in the middle of a character.
  py::set_error(type, py::reinterpret_steal<py::object>(
                          PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace")));
}

void bind_errors(py::module_& module) {
  module.attr("PeerError") = py::handle(peer_error_type());
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(std::move(error));
    } catch (const std::invalid_argument& invalid) {
      set_error(PyExc_ValueError, invalid.what());
    } catch (const PeerError& failure) {
      set_error(peer_error_type(), failure.what());
    } catch (const Error& failure) {
      set_error(PyExc_RuntimeError, failure.what());
    }
  });
  detail::translate_peer_errors_of_hooks([](const PeerError& error) {
    throw detail::ErrorOfPythonType(peer_error_type(), detail::as_utf8(error.what()));
  });
}

}  // namespace
}  // namespace shardine::python

PYBIND11_MODULE(_C, module) {        // NOLINT
  using namespace shardine::python;  // NOLINT(*-using-namespace)
  bind_errors(module);
  bind_policy(module);
  bind_group(module);
  bind_sharding(module);
  bind_optimizer(module);
  bind_gradients(module);
  bind_steps(module);
  bind_parameter(module);
  bind_unit(module);
  bind_summary(module);
  bind_checkpoint(module);
  bind_weights(module);
  bind_parity(module);
}
