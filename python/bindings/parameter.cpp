#include "engine/parameter/parameter.h"

#include "device/host_memory.h"
#include "device/memory.h"
#include "device/uploads.h"
#include "engine/parameter/unfilled.h"
#include "tensors.h"

#include <pybind11/functional.h>

namespace shardine::python {
namespace {

/// A parameter of a Python module. The module shows a DTensor, except while it computes.
///
/// It holds the Python objects and not their tensors: `Module.to` swaps a DTensor's contents, which
/// torch allows only if nothing else holds them.
class ModuleBinding final : public detail::Binding {
 public:
  ModuleBinding(py::object handle, py::object unsharded, py::object idle_class)
      : handle_(std::move(handle)),
        unsharded_(std::move(unsharded)),
        plain_class_(py::type::of(unsharded_)),
        idle_class_(std::move(idle_class)) {}

  ~ModuleBinding() override {
    // The last owner may be a graph that another thread frees, or a static at exit.
    if (Py_IsInitialized() == 0) {
      std::ignore = std::make_unique<Objects>(take_objects()).release();
      return;
    }
    const PyGILState_STATE gil = PyGILState_Ensure();
    set_class(plain_class_);  // nothing can gather it any more
    take_objects();
    PyGILState_Release(gil);
  }

  [[nodiscard]] const at::Tensor& handle() const override {
    return THPVariable_Unpack(handle_.ptr());
  }

  [[nodiscard]] at::Tensor local_of(const at::Tensor& tensor) const override {
    const py::gil_scoped_acquire gil;
    const py::object rows = local_object(tensor.is_same(handle()) ? handle_ : py::cast(tensor));
    return rows ? tensor_of(rows) : at::Tensor();
  }

  [[nodiscard]] at::Tensor gradient_on(const at::Tensor& local) const override {
    const py::gil_scoped_acquire gil;
    return tensor_of(wrapped(local));
  }

  [[nodiscard]] at::Tensor new_gradient() override {
    const py::gil_scoped_acquire gil;
    const c10::InferenceMode no_inference(false);
    const at::Tensor shard = local_of(handle());
    if (!last_gradient_ || !is_free(last_gradient_, shard)) {
      last_gradient_ = wrapped(detail::new_like(shard, shard.scalar_type()));
    }
    return tensor_of(last_gradient_);
  }

  void forget_last_gradient() override {
    const py::gil_scoped_acquire gil;
    last_gradient_ = py::object();
  }

  void show_unsharded() override { replace_in_slots(handle_, unsharded_); }
  void show_shard() override { replace_in_slots(unsharded_, handle_); }

  void set_idle(bool is_idle) override {
    const py::gil_scoped_acquire gil;
    set_class(is_idle ? idle_class_ : plain_class_);
  }

  /// A place where a module keeps this parameter.
  void add_slot(py::dict parameters, py::object key) {
    std::erase_if(slots_, [&](const Slot& slot) {
      return slot.parameters.is(parameters) && slot.key.equal(key);
    });
    slots_.push_back({std::move(parameters), std::move(key)});
  }

 private:
  struct Slot {
    py::dict parameters;
    py::object key;
  };
  using Objects =
      std::tuple<py::object, py::object, py::object, py::object, py::object, std::vector<Slot>>;

  /// A slot that the user has given another parameter is left alone.
  void replace_in_slots(py::handle from, py::handle to) const {
    const py::gil_scoped_acquire gil;
    for (const Slot& slot : slots_) {
      if (find_in(slot.parameters, slot.key).is(from)) {
        PyObject_SetItem(slot.parameters.ptr(), slot.key.ptr(), to.ptr());
      }
    }
  }

  /// As an assignment to `__class__`, without its comparison of the two layouts.
  void set_class(py::handle type) const {
    const py::handle old = py::type::handle_of(unsharded_);
    Py_SET_TYPE(unsharded_.ptr(), reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr()));
    old.dec_ref();
  }

  [[nodiscard]] py::object wrapped(const at::Tensor& local) const {
    return dtensor_helpers().attr("wrap_like")(local, handle_);
  }

  Objects take_objects() {
    return {std::move(handle_),     std::move(unsharded_),     std::move(plain_class_),
            std::move(idle_class_), std::move(last_gradient_), std::move(slots_)};
  }

  /// Whether neither Python nor C++ holds this DTensor, its shard or that memory.
  static bool is_free(const py::object& gradient, const at::Tensor& shard) {
    const py::object rows = local_object(gradient);
    return gradient.ref_count() == 1 && tensor_of(gradient).use_count() == 1 &&
           !tensor_of(gradient).requires_grad() && rows.ref_count() == 2 &&
           tensor_of(rows).use_count() == 1 && detail::can_reuse_like(tensor_of(rows), shard);
  }

  py::object handle_;
  py::object unsharded_;
  py::object plain_class_;
  /// A subclass that sees each use. A forward computes with the plain one, and pays nothing for it.
  py::object idle_class_;
  py::object last_gradient_;
  std::vector<Slot> slots_;
};

}  // namespace

void bind_parameter(py::module_& module) {
  using detail::CustomCollectives;
  using detail::Parameter;
  using detail::ParameterOptions;
  py::class_<CustomCollectives, std::shared_ptr<CustomCollectives>>(module, "CustomCollectives")
      .def(py::init<CustomCollectives::Allocate, CustomCollectives::Transfer,
                    CustomCollectives::Allocate, CustomCollectives::Transfer,
                    CustomCollectives::InPlace, CustomCollectives::InPlace>(),
           py::kw_only(), py::arg("allocate_for_all_gather") = py::none(),
           py::arg("all_gather") = py::none(), py::arg("allocate_for_reduce_scatter") = py::none(),
           py::arg("reduce_scatter") = py::none(), py::arg("all_reduce") = py::none(),
           py::arg("after_reduction") = py::none());
  py::class_<ParameterOptions>(module, "ParameterOptions")
      .def_readwrite("requires_all_reduce", &ParameterOptions::requires_all_reduce)
      .def_readwrite("is_last_backward", &ParameterOptions::is_last_backward)
      .def_property("custom", nullptr,
                    [](ParameterOptions& self, std::shared_ptr<CustomCollectives> custom) {
                      self.custom = std::move(custom);
                    })
      .def_readwrite("syncs_gradient", &ParameterOptions::syncs_gradient)
      .def_readwrite("gradient_divisor", &ParameterOptions::gradient_divisor)
      .def_readwrite("sharded_at", &ParameterOptions::sharded_at)
      .def_readwrite("is_renormed", &ParameterOptions::is_renormed)
      .def_readwrite("may_be_unfilled", &ParameterOptions::may_be_unfilled);
  py::class_<Parameter, std::shared_ptr<Parameter>>(module, "Parameter")
      .def(py::init([](const detail::Policy& policy, const py::object& handle,
                       const py::object& unsharded, const py::object& idle_class) {
        auto parameter = std::make_shared<Parameter>(
            "", tensor_of(handle).sizes(), policy, tensor_of(unsharded),
            std::make_unique<ModuleBinding>(handle, unsharded, idle_class));
        parameter->options().awaits_uploads = true;
        return parameter;
      }))
      .def("rename", &Parameter::rename)
      .def("add_slot",
           [](const Parameter& self, py::dict parameters, py::object key) {
             dynamic_cast<ModuleBinding&>(self.binding())
                 .add_slot(std::move(parameters), std::move(key));
           })
      .def("watch_old_views",
           [](Parameter& self, const at::Tensor& original) {
             self.watch_old_views(detail::OldViews(original, self.binding().handle()));
           })
      .def_property_readonly("is_readable",
                             [](const Parameter& self) {
                               return self.unsharded().residency() >=
                                      detail::Residency::kKeptReadable;
                             })
      .def_property_readonly("options",
                             [](Parameter& self) -> ParameterOptions& { return self.options(); });
  module.def("return_freed_memory", &detail::return_freed_memory, WithoutGil());
  module.def("await_uploads", &detail::await_uploads);
  module.def("mark_unfilled", &detail::mark_unfilled);
  module.def("is_unfilled", &detail::is_unfilled);
}

}  // namespace shardine::python
