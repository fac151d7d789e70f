// Stands in for checkpoint.cpp and parity.cpp in a build with SHARDINE_CHECKPOINTS off.

#include "bindings.h"

void shardine::python::bind_checkpoint(py::module_& /*module*/) {}
void shardine::python::bind_parity(py::module_& /*module*/) {}
