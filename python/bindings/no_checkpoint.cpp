// Stands in for the files that need checkpoints, when SHARDINE_CHECKPOINTS is off.

#include "bindings.h"

void shardine::python::bind_checkpoint(py::module_& /*module*/) {}
void shardine::python::bind_weights(py::module_& /*module*/) {}
void shardine::python::bind_parity(py::module_& /*module*/) {}
