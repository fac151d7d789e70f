#include "bindings.h"
#include "comm/backends.h"
#include "comm/c10d/process_group_backend.h"
#include "comm/communicator.h"
#include "comm/connect.h"
#include "comm/monitor.h"
#include "comm/shared/mapping.h"
#include "compat/gloo_backend.h"
#include "frontend/launch/job_store.h"

#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace shardine::python {
namespace {

Group connect_through(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                      std::chrono::milliseconds timeout,
                      const std::optional<c10::intrusive_ptr<c10d::Backend>>& witness,
                      const std::vector<int>& ranks_in_witness, std::optional<int> local_rank) {
  const detail::Membership membership{.rank = rank,
                                      .size = size,
                                      .timeout = detail::timeout_from_environment(timeout),
                                      .local_rank = local_rank};
  Group group = detail::connect(store, membership, [&](int peer) {
    return witness && detail::has_gloo_lost(**witness, ranks_in_witness[peer]);
  });
  group.communicator().job_ranks = ranks_in_witness;
  return group;
}

using NewBackend = std::function<std::optional<c10::intrusive_ptr<c10d::Backend>>(
    c10::intrusive_ptr<c10d::Store> store, int index, int size, at::Device)>;

void make_backends_with(const Group& group, NewBackend make) {
  group.communicator().backends().use_factory(
      [make = std::move(make)](detail::Communicator& communicator, const detail::Rendezvous& at) {
        const auto backend = make(at.store, at.index, at.size, at.device);
        return backend ? backend_on(communicator, *backend, at.device.type()) : nullptr;
      });
}

py::list agree_on_bytes(const Group& group, const std::string& operation, const std::string& topic,
                        const std::optional<std::string>& message) {
  std::vector<std::optional<std::string>> messages;
  {
    const py::gil_scoped_release no_gil;
    messages = group.communicator().agree({operation, topic, {}, detail::Site::Kind::kIndependent},
                                          message);
  }
  py::list all;
  for (const std::optional<std::string>& each : messages) {
    all.append(each ? py::object(py::bytes(*each)) : py::none());
  }
  return all;
}

}  // namespace

void bind_group(py::module_& module) {
  py::class_<Group>(module, "Group")
      .def(py::init<>())
      .def(py::init(&connect_through), WithoutGil())
      .def_property_readonly("rank", &Group::rank)
      .def_property_readonly("size", &Group::size)
      .def_property_readonly("agreements",
                             [](const Group& self) { return self.communicator().agreements(); })
      .def("agree", &agree_on_bytes)
      .def("sum", &Group::sum, WithoutGil())
      .def("broadcast", &Group::broadcast, py::arg(), py::arg("source") = 0, WithoutGil())
      .def_static("fake",
                  [](int rank, int size, std::chrono::milliseconds timeout) {
                    return detail::new_fake_group({.rank = rank, .size = size, .timeout = timeout});
                  })
      .def("make_backends_with", &make_backends_with)
      .def("lend", [](const Group& group, std::vector<int> ranks,
                      c10::intrusive_ptr<c10d::ProcessGroup> process_group) {
        group.communicator().backends().lend(std::move(ranks), std::move(process_group));
      });
  using detail::Job;
  py::class_<Job>(module, "Job")
      .def(py::init<>())
      .def_readwrite("rank", &Job::rank)
      .def_readwrite("size", &Job::size)
      .def_readwrite("local_rank", &Job::local_rank)
      .def_readwrite("local_size", &Job::local_size)
      .def_readwrite("host", &Job::host)
      .def_readwrite("port", &Job::port)
      .def_readwrite("serves_store", &Job::serves_store)
      .def_readwrite("is_on_one_host", &Job::is_on_one_host)
      .def(
          "open_store",
          [](const Job& job, std::chrono::milliseconds timeout) {
            return detail::open_store(job, detail::timeout_from_environment(timeout));
          },
          WithoutGil());
  module.def("job_from_environment", &detail::job_from_environment);
  module.def("local_rank_from_launcher", &detail::local_rank_from_launcher);
  module.def("leave_groups", &detail::Monitor::leave_all, WithoutGil());
  module.def("can_read_page_map", &detail::can_read_page_map);
  module.def("try_shared_memory", [] {
    const detail::Mapping page(detail::make_memory_file(1), 1, detail::Mapping::Writes::kShared);
  });
}

}  // namespace shardine::python
