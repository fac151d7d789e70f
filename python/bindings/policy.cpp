#include "engine/policy.h"

#include "bindings.h"
#include "sharding/shard_spec.h"

namespace shardine::python {

void bind_policy(py::module_& module) {
  using detail::Policy;
  using detail::RankMesh;
  using Dtype = std::optional<at::ScalarType>;
  py::class_<RankMesh>(module, "RankMesh")
      .def(py::init<int, std::vector<int>, int>(), py::kw_only(), py::arg("rank"), py::arg("ranks"),
           py::arg("shards"));
  using detail::ShardSpec;
  py::class_<ShardSpec>(module, "ShardSpec")
      .def(py::init([](const std::vector<int64_t>& shape, const RankMesh& mesh,
                       const std::vector<std::pair<int64_t, int>>& pairs) {
        std::vector<detail::DimSplit> splits;
        splits.reserve(pairs.size());
        for (const auto& [dim, parts] : pairs) {
          splits.push_back({.dim = dim, .parts = parts});
        }
        return ShardSpec(shape, mesh, splits);
      }))
      .def_property_readonly("shape", [](const ShardSpec& self) { return self.shape().vec(); })
      .def("shard_of",
           [](const ShardSpec& self, const at::Tensor& full) { return self.shard_of(full); });
  py::class_<Policy>(module, "Policy")
      .def(py::init([](const RankMesh& mesh, const std::string& strategy, py::handle reshard,
                       Dtype param_dtype, Dtype reduce_dtype, Dtype output_dtype, bool cast_inputs,
                       std::optional<bool> pin_memory, at::Device device) {
             ShardOptions options{
                 .strategy = strategy_named(strategy),
                 .mesh = Mesh{mesh.replicas(), mesh.shards()},
                 .mp_policy = {param_dtype, reduce_dtype, output_dtype, cast_inputs},
                 .device = device};
             if (py::isinstance<py::bool_>(reshard)) {
               options.reshard_after_forward = reshard.cast<bool>();
             } else if (!reshard.is_none()) {
               options.reshard_after_forward = reshard.cast<int>();
             }
             if (pin_memory) {
               options.offload_policy = CPUOffloadPolicy{*pin_memory};
             }
             return Policy(options, mesh);
           }),
           py::arg(), py::kw_only(), py::arg("strategy"), py::arg("reshard_after_forward"),
           py::arg("param_dtype"), py::arg("reduce_dtype"), py::arg("output_dtype"),
           py::arg("cast_forward_inputs"), py::arg("pin_memory"), py::arg("device"))
      .def("on_dim",
           [](const Policy& self, int64_t dim, const std::string& name,
              const std::vector<int64_t>& shape, bool holds_values) {
             Policy policy = self.on_dim(dim, name, shape);
             policy.holds_values = holds_values;
             return policy;
           })
      .def_readonly("dim", &Policy::dim)
      .def_readonly("holds_values", &Policy::holds_values)
      .def_readonly("device", &Policy::device)
      .def_property_readonly("home", &Policy::home)
      .def_property_readonly("param_dtype",
                             [](const Policy& self) { return self.precision.param_dtype; });
  module.def("check_strategy", [](const std::string& name) { std::ignore = strategy_named(name); });
}

}  // namespace shardine::python
