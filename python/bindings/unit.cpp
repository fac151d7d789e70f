#include "engine/engine.h"
#include "fingerprint.h"
#include "frontend/describe.h"
#include "frontend/input_copy.h"
#include "tensors.h"

namespace shardine::python {
namespace {

struct PythonUnit {
  std::shared_ptr<detail::Unit> unit;
  Fingerprint fingerprint;
  bool is_bound = false;

  /// `state` is the unit's `shardine._runner.Runner`.
  void refresh(py::handle state, bool is_local) const {
    const py::gil_scoped_acquire gil;
    if (!is_bound || fingerprint != Fingerprint(state.attr("modules"))) {
      state.attr("refresh")(is_local);
    }
  }

  [[nodiscard]] auto refresher(py::handle state) const {
    return [this, state](bool is_local) { refresh(state, is_local); };
  }

  [[nodiscard]] detail::Units units(bool recurse) const {
    return recurse ? detail::tree_of(unit) : detail::Units{unit};
  }
};

/// Lists the buffers of a runner, for as long as that lives.
std::function<detail::Buffers()> buffers_of(const py::object& state) {
  // The last owner may be a graph that another thread frees, or a static at exit.
  const std::shared_ptr<py::weakref> reference(new py::weakref(py::handle(state)),
                                               [](py::weakref* each) {
                                                 if (Py_IsInitialized() != 0) {
                                                   const PyGILState_STATE gil = PyGILState_Ensure();
                                                   std::default_delete<py::weakref>()(each);
                                                   PyGILState_Release(gil);
                                                 }
                                               });
  return [reference] {
    const py::gil_scoped_acquire gil;
    detail::Buffers buffers;
    if (const py::object living = (*reference)(); !living.is_none()) {
      for (const py::handle entry : living.attr("persistent_buffers")()) {
        auto [name, tensor, is_training] = entry.cast<std::tuple<std::string, at::Tensor, bool>>();
        buffers.push_back({std::move(name), std::move(tensor), is_training});
      }
    }
    return buffers;
  };
}

/// One forward of a unit. Python makes it before its `try`, so that no interrupt can come between
/// entering the unit and being ready to leave it.
class PythonCall {
 public:
  explicit PythonCall(const PythonUnit& unit) : unit_(unit) {}
  PythonCall(const PythonCall&) = delete;
  PythonCall& operator=(const PythonCall&) = delete;
  ~PythonCall() {
    if (call_ && Py_IsInitialized() != 0) {  // a second interrupt has come in the handler
      PyThreadState* thread = PyEval_SaveThread();
      unit_.unit->engine->leave_by_error(call_, "it was interrupted.");
      PyEval_RestoreThread(thread);
    }
  }

  void enter(py::handle state) {
    has_begun_ = true;
    call_ = unit_.unit->engine->enter(unit_.unit, unit_.refresher(state));
  }

  void wake(const detail::ParameterList& parameters) {
    unit_.unit->engine->wake(*call_, parameters);
  }

  std::vector<at::Tensor> leave(std::vector<at::Tensor> outputs) {
    unit_.unit->engine->leave(call_, outputs);
    call_.reset();
    return outputs;
  }

  /// It does nothing if the engine has seen the error itself, or the unit has been left.
  void leave_by_error(py::handle error) {
    auto cause = py::type::handle_of(error).attr("__name__").cast<std::string>();
    try {
      cause += ": " + py::str(error).attr("encode")("utf-8", "replace").cast<std::string>();
    } catch (const py::error_already_set& another) {
      if (!another.matches(PyExc_Exception)) {  // `str` runs the handler of a pending Ctrl-C
        fail(cause);
        throw;
      }
    }
    fail(cause);
  }

  [[nodiscard]] bool is_running() const { return call_ != nullptr; }

  [[nodiscard]] std::optional<at::Device> device_for_inputs() const {
    if (call_->is_outermost()) {
      for (const auto& unit : detail::tree_of(call_->unit)) {
        if (!unit->parameters.empty()) {
          return unit->parameters[0]->unsharded().tensor().device();
        }
      }
    }
    return std::nullopt;
  }

 private:
  void fail(const std::string& cause) {
    const py::gil_scoped_release no_gil;
    if (call_) {
      unit_.unit->engine->leave_by_error(std::exchange(call_, nullptr), cause);
    } else if (!has_begun_) {
      unit_.unit->engine->fail_to_enter(*unit_.unit, cause);
    }
  }

  const PythonUnit& unit_;
  bool has_begun_ = false;
  std::shared_ptr<detail::Call> call_;
};

}  // namespace

void bind_unit(py::module_& module) {
  using detail::Engine;
  py::class_<detail::InputCopy>(module, "InputCopy")
      .def(py::init<at::Tensor, at::Tensor>())
      .def("write_back", &detail::InputCopy::write_back);
  module.def("is_any_engine_busy", &Engine::is_any_busy, WithoutGil());
  module.def(
      "expect_backward",
      [](const std::vector<at::Tensor>& roots) {
        const detail::BackwardGraph graph(roots);
        Engine::expect_backward(graph);
        return graph.subclass_leaves();
      },
      WithoutGil());
  using detail::UnitControls;
  const auto list_setter = [](auto list) {
    return [list](UnitControls& self, const std::vector<PythonUnit*>& units) {
      (self.*list).clear();
      for (const PythonUnit* each : units) {
        (self.*list).push_back(each->unit);
      }
    };
  };
  py::class_<UnitControls>(module, "UnitControls")
      .def("prefetch_in_forward", list_setter(&UnitControls::forward_prefetch))
      .def("prefetch_in_backward", list_setter(&UnitControls::backward_prefetch))
      .def_readwrite("reshards_after_backward", &UnitControls::reshards_after_backward)
      .def_readwrite("unshards_in_backward", &UnitControls::unshards_in_backward);
  py::class_<PythonUnit>(module, "Unit")
      .def(py::init([](const Group& group, const py::object& state) {
        return PythonUnit{
            .unit = std::make_shared<detail::Unit>(detail::Unit{
                .engine = Engine::of(group), .name = "", .buffers = buffers_of(state)}),
            .fingerprint = {}};
      }))
      .def("bind",
           [](PythonUnit& self, std::string name, size_t modules, detail::ParameterList parameters,
              const std::vector<PythonUnit*>& children) {
             self.unit->name = std::move(name);
             self.unit->modules = modules;
             self.unit->is_listed = true;
             self.unit->parameters = std::move(parameters);
             self.unit->children.clear();
             for (const PythonUnit* child : children) {
               self.unit->children.push_back(child->unit);
             }
           })
      .def("await_listing",
           [](const PythonUnit& self, std::string name) {
             self.unit->name = std::move(name);
             self.unit->is_listed = false;
           })
      .def("be_part_of",
           [](const PythonUnit& self, const std::vector<PythonUnit*>& owners, bool is_open_ended) {
             detail::Unit& part = *self.unit;
             part.owners.clear();
             for (const PythonUnit* owner : owners) {
               part.owners.push_back(owner->unit);
             }
             part.is_listed = owners.at(0)->unit->is_listed;
             part.is_open_ended = is_open_ended;
             part.is_replicated = owners.at(0)->unit->is_replicated;
             part.shards_after_forward = owners[0]->unit->shards_after_forward;
           })
      .def("set_replicated", [](const PythonUnit& self, bool on) { self.unit->is_replicated = on; })
      .def("set_recomputes", [](const PythonUnit& self, bool on) { self.unit->recomputes = on; })
      .def("refresh", &PythonUnit::refresh)
      .def("remember",
           [](PythonUnit& self, const py::list& modules) {
             self.fingerprint = Fingerprint(modules);
             self.is_bound = true;
           })
      .def("set_policy",
           [](const PythonUnit& self, const detail::Policy& policy) {
             self.unit->shards_after_forward = policy.shards_after_forward;
           })
      .def("set_broadcast_buffers",
           [](const PythonUnit& self, bool on) { self.unit->buffer_schedule.follows_ddp = on; })
      .def(
          "unshard",
          [](const PythonUnit& self, py::handle state, bool recurse) {
            self.unit->engine->unshard(self.unit, self.units(recurse), self.refresher(state));
          },
          WithoutGil())
      .def(
          "reshard",
          [](const PythonUnit& self, bool recurse) {
            self.unit->engine->reshard(self.units(recurse));
          },
          WithoutGil())
      .def(
          "start_unshard",
          [](const PythonUnit& self, py::handle state) {
            self.unit->engine->start_unshard(self.unit, self.refresher(state));
          },
          WithoutGil())
      .def(
          "gather_on_demand",
          [](const PythonUnit& self, py::handle state) {
            return self.unit->engine->gather_on_demand(self.unit, self.refresher(state));
          },
          WithoutGil())
      .def_property_readonly("is_busy",
                             [](const PythonUnit& self) { return self.unit->engine->is_busy(); })
      .def(
          "adopt_replicas",
          [](const PythonUnit& self, py::handle state) {
            self.unit->engine->adopt_replicas(self.unit, self.refresher(state));
          },
          WithoutGil())
      .def_property_readonly("awaits_unshard",
                             [](const PythonUnit& self) { return self.unit->awaits_unshard; })
      .def(
          "await_streams", [](const PythonUnit& self) { self.unit->engine->await_streams(); },
          WithoutGil())
      .def(
          "finalize_backward",
          [](const PythonUnit& self) { self.unit->engine->finalize_backward(); }, WithoutGil())
      .def(
          "check_edits", [](const PythonUnit& self) { self.unit->engine->check_edits(); },
          WithoutGil())
      .def(
          "level_buffers",
          [](const PythonUnit& self) { self.unit->engine->level_buffers(*self.unit); },
          WithoutGil())
      .def_property_readonly("streams",
                             [](const PythonUnit& self) { return self.unit->engine->streams(); })
      .def_property_readonly(
          "controls", [](const PythonUnit& self) -> UnitControls& { return self.unit->controls; })
      .def("discard_unreduced",
           [](const PythonUnit& self) { detail::discard_unreduced(self.unit); })
      .def("describe", [](const PythonUnit& self) { return detail::describe_units(self.unit); });
  py::class_<PythonCall>(module, "Call")
      .def(py::init<const PythonUnit&>(), py::keep_alive<1, 2>())
      .def("enter", &PythonCall::enter, WithoutGil())
      .def("wake", &PythonCall::wake, WithoutGil())
      .def("leave", &PythonCall::leave, WithoutGil())
      .def("leave_by_error", &PythonCall::leave_by_error)
      .def_property_readonly("is_running", &PythonCall::is_running)
      .def_property_readonly("device_for_inputs", &PythonCall::device_for_inputs);
}

}  // namespace shardine::python
