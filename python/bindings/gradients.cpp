#include "optim/loss_scale.h"
#include "tensors.h"

#include <c10/util/ScopeExit.h>

namespace shardine::python {
namespace {

/// Runs `action` on the gradients of these parameters, without the GIL.
auto with_gradients(const py::list& parameters, const auto& action) {
  thread_local detail::Gradients gradients;
  gradients.clear();
  Lender lender;
  for (const py::handle parameter : parameters) {
    lender.add_gradient(gradients, parameter);
  }
  const auto let_go_of_groups = c10::make_scope_exit([] { gradients.clear(); });
  const py::gil_scoped_release no_gil;
  return action(gradients);
}

}  // namespace

void bind_gradients(py::module_& module) {
  using detail::Gradients;
  using detail::LossScale;
  module.def("clip_grad_norm",
             [](const py::list& parameters, double max_norm, double type, bool error_if_nonfinite) {
               return with_gradients(parameters, [&](const Gradients& gradients) {
                 return detail::clip_to_norm(gradients, max_norm, type, error_if_nonfinite)
                     .to(gradients.norm_dtype());
               });
             });
  module.def("clip_grad_value", [](const py::list& parameters, double limit) {
    Gradients gradients;  // no groups: nothing is exchanged
    Lender lender;
    for (const py::handle parameter : parameters) {
      gradients.add(lender.local_gradient(parameter), tensor_of(parameter), nullptr, true);
    }
    gradients.clamp(limit);
  });

  using State = std::tuple<double, double, double, int64_t, int64_t>;
  const auto from_tuple = [](const State& state) {
    return std::apply([](auto... values) { return GradScaler::StateDict{values...}; }, state);
  };
  py::class_<LossScale>(module, "LossScale")
      .def(py::init([=](const State& state) { return LossScale(from_tuple(state)); }))
      .def_property(
          "state",
          [](const LossScale& self) {
            const GradScaler::StateDict& state = self.state();
            return State{state.scale, state.growth_factor, state.backoff_factor,
                         state.growth_interval, state.growth_tracker};
          },
          [=](LossScale& self, const State& state) { self.set_state(from_tuple(state)); })
      .def_property_readonly("is_between_iterations", &LossScale::is_between_iterations)
      .def("has_overflow", [](const LossScale& self,
                              py::handle optimizer) { return self.has_overflow(optimizer.ptr()); })
      .def("load", [=](LossScale& self, const State& state) { self.load(from_tuple(state)); })
      .def("scale", &LossScale::scale)
      .def("unscale",
           [](LossScale& self, py::handle optimizer, const py::list& parameters) {
             with_gradients(parameters, [&](const Gradients& gradients) {
               self.unscale(optimizer.ptr(), gradients);
             });
           })
      .def("prepare_step",
           [](LossScale& self, py::handle optimizer, const py::list& parameters, bool is_folded) {
             return with_gradients(parameters, [&](const Gradients& gradients) {
               return self.prepare_step(optimizer.ptr(), gradients, is_folded);
             });
           })
      .def("finish_step",
           [](LossScale& self, py::handle optimizer, const py::list& parameters) {
             with_gradients(parameters, [&](const Gradients& gradients) {
               self.finish_step(optimizer.ptr(), gradients);
             });
           })
      .def("update", &LossScale::update);
}

}  // namespace shardine::python
