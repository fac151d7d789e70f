#include "bindings.h"
#include "train/run_record.h"

#include <sstream>

namespace shardine::python {

void bind_parity(py::module_& module) {
  using detail::RunRecord;
  using Fields = std::tuple<std::vector<std::string>, std::vector<std::vector<uint32_t>>,
                            std::vector<double>, double, std::vector<at::Tensor>>;
  py::class_<detail::Recorder>(module, "Recorder")
      .def(py::init<>())
      .def("observe", &detail::Recorder::observe)
      .def("finish", [](detail::Recorder& self) {
        RunRecord record = self.finish();
        return Fields(record.names, record.checksums, record.seconds, record.peak_bytes,
                      record.weights);
      });
  py::class_<Parity> parity(module, "Parity");
  py::class_<Parity::Cost>(parity, "Cost")
      .def_readonly("seconds_per_step", &Parity::Cost::seconds_per_step)
      .def_readonly("peak_bytes", &Parity::Cost::peak_bytes);
  parity.def_readonly("equal", &Parity::equal)
      .def_readonly("first_step", &Parity::first_step)
      .def_property_readonly("first_parameter",
                             [](const Parity& self) {
                               return self.equal ? std::nullopt
                                                 : std::optional(self.first_parameter);
                             })
      .def_readonly("max_difference", &Parity::max_difference)
      .def_readonly("ddp", &Parity::ddp)
      .def_readonly("sharded", &Parity::sharded)
      .def("__bool__", [](const Parity& self) { return self.equal; })
      .def("__repr__", [](const Parity& self) { return (std::ostringstream() << self).str(); });
  module.def("parity_of", [](const std::vector<std::pair<Fields, Fields>>& ranks) {
    const auto record = [](const Fields& fields) {
      return std::apply([](const auto&... each) { return RunRecord{each...}; }, fields);
    };
    std::vector<Parity> each;
    each.reserve(ranks.size());
    for (const auto& [ddp, sharded] : ranks) {
      each.push_back(detail::parity_of(record(ddp), record(sharded)));
    }
    return detail::parity_of(each, std::get<0>(ranks.at(0).first));
  });
}

}  // namespace shardine::python
