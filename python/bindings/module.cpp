#include "bindings.h"

#include <shardine/error.h>

PYBIND11_MODULE(_C, module) {        // NOLINT
  using namespace shardine::python;  // NOLINT(*-using-namespace)
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(std::move(error));
    } catch (const std::invalid_argument& invalid) {
      py::set_error(PyExc_ValueError, invalid.what());
    } catch (const shardine::Error& failure) {
      // Text from another rank may have been cut in the middle of a character.
      const std::string_view text = failure.what();
      py::set_error(PyExc_RuntimeError, py::reinterpret_steal<py::object>(PyUnicode_DecodeUTF8(
                                            text.data(), std::ssize(text), "replace")));
    }
  });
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
