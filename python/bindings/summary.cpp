#include <shardine/summary.h>

#include "bindings.h"
#include "frontend/plan.h"

#include <c10/util/StringUtil.h>

namespace shardine::python {
namespace {

py::list estimate(const detail::PlannedJob& job) {
  using py::literals::operator""_a;
  py::list rows;
  for (const detail::Estimate& row : detail::estimate(job)) {
    rows.append(py::dict("strategy"_a = row.strategy, "shard_bytes"_a = row.shard_bytes,
                         "buffer_bytes"_a = row.buffer_bytes,
                         "activation_bytes"_a = row.activation_bytes,
                         "sent_bytes"_a = row.sent_bytes, "link_bytes"_a = row.link_bytes,
                         "link_seconds"_a = row.link_seconds, "messages"_a = row.messages));
  }
  return rows;
}

}  // namespace

void bind_summary(py::module_& module) {
  py::class_<Summary>(module, "Summary",
                      "This rank's time, traffic and memory. Print it for a table, and subtract an "
                      "earlier one for what happened since.")
      .def_readonly("forwards", &Summary::forwards)
      .def_readonly("backwards", &Summary::backwards)
      .def_readonly("steps", &Summary::steps)
      .def_readonly("gathers_on_demand", &Summary::gathers_on_demand)
      .def_readonly("check_seconds", &Summary::check_seconds)
      .def_readonly("gather_seconds", &Summary::gather_seconds)
      .def_readonly("reduce_seconds", &Summary::reduce_seconds)
      .def_readonly("step_seconds", &Summary::step_seconds)
      .def_readonly("wait_seconds", &Summary::wait_seconds)
      .def_readonly("bytes_sent", &Summary::bytes_sent)
      .def_readonly("bytes_received", &Summary::bytes_received)
      .def_readonly("host_bytes", &Summary::host_bytes)
      .def_readonly("device_bytes", &Summary::device_bytes)
      .def_readonly("lacks_page_map", &Summary::lacks_page_map)
      .def(
          "__sub__", [](const Summary& later, const Summary& earlier) { return later - earlier; },
          py::is_operator())
      .def("__repr__", [](const Summary& self) { return c10::str(self); });
  module.def("summary", &summary,
             "Where this rank's time, traffic and memory have gone since the process began.");

  py::class_<detail::PlannedJob>(module, "PlannedJob")
      .def(py::init<double, int64_t, int64_t, int64_t, int64_t, double, int, int, int64_t, bool,
                    bool, int, double, bool, int64_t, int64_t, int64_t, bool>(),
           py::kw_only(), py::arg("parameters"), py::arg("units"), py::arg("tensors"),
           py::arg("hosts"), py::arg("ranks"), py::arg("bandwidth"), py::arg("param_bytes"),
           py::arg("reduce_bytes"), py::arg("states"), py::arg("shares_memory"),
           py::arg("is_native"), py::arg("weight_bytes"), py::arg("state_bytes"),
           py::arg("steps_in_backward"), py::arg("tokens"), py::arg("width"), py::arg("vocabulary"),
           py::arg("recomputes"))
      .def("estimate", &estimate);
}

}  // namespace shardine::python
