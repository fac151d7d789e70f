#include "module_binding.h"

#include "compat/tensor.h"
#include "device/memory.h"
#include "engine/parameter/storage.h"

namespace shardine::python {
namespace {

/// Whether neither Python nor C++ holds this DTensor, its shard or that memory.
bool is_free(const py::object& gradient) {
  const py::object local = local_object(gradient);
  return gradient.ref_count() == 1 && tensor_of(gradient).use_count() == 1 &&
         !tensor_of(gradient).requires_grad() && local.ref_count() == 2 &&
         tensor_of(local).use_count() == 1 && detail::owns_memory_alone(tensor_of(local));
}

}  // namespace

ModuleBinding::ModuleBinding(py::object handle, py::object unsharded, py::object idle_class,
                             py::object presenter)
    : has_presenter_(!presenter.is_none()),
      objects_{.handle = std::move(handle),
               .unsharded = std::move(unsharded),
               .plain_class = {},
               .idle_class = std::move(idle_class),
               .presenter = std::move(presenter)} {
  objects_.plain_class = py::type::of(objects_.unsharded);
}

ModuleBinding::~ModuleBinding() {
  // The last owner may be a graph that another thread frees, or a static at exit.
  if (Py_IsInitialized() == 0) {
    std::ignore = std::make_unique<std::pair<Objects, detail::TransientMemory>>(
                      std::move(objects_), std::move(transient_))
                      .release();
    return;
  }
  const PyGILState_STATE gil = PyGILState_Ensure();
  set_class(objects_.plain_class);  // nothing can gather it any more
  objects_ = {};
  transient_ = {};
  PyGILState_Release(gil);
}

at::Tensor ModuleBinding::local_of(const at::Tensor& tensor) const {
  const py::gil_scoped_acquire gil;
  const bool is_handle = tensor.is_same(handle());
  if (const py::object local = local_object(is_handle ? objects_.handle : py::cast(tensor))) {
    return tensor_of(local);
  }
  return is_handle && has_presenter_ ? tensor : at::Tensor();  // a payload's is plain
}

at::Tensor ModuleBinding::gradient_on(const at::Tensor& local) const {
  const py::gil_scoped_acquire gil;
  return tensor_of(wrapped(local));
}

at::Tensor ModuleBinding::new_gradient(const detail::ParameterStorage& storage) {
  const py::gil_scoped_acquire gil;
  const c10::InferenceMode no_inference(false);
  py::object& last = objects_.last_gradient;
  if (!last || !is_free(last) || !storage.fits_gradient(tensor_of(local_object(last)))) {
    last = wrapped(storage.new_gradient());
  }
  return tensor_of(last);
}

void ModuleBinding::forget_last_gradient() {
  const py::gil_scoped_acquire gil;
  objects_.last_gradient = py::object();
}

void ModuleBinding::show_unsharded() {
  if (!has_presenter_) {
    replace_in_slots(objects_.handle, objects_.unsharded);
  }
}

void ModuleBinding::show_shard() {
  if (!has_presenter_) {
    replace_in_slots(objects_.unsharded, objects_.handle);
  }
}

void ModuleBinding::set_idle(bool is_idle) {
  if (!has_presenter_) {
    const py::gil_scoped_acquire gil;
    set_class(is_idle ? objects_.idle_class : objects_.plain_class);
  }
}

void ModuleBinding::update_shard() {
  if (has_presenter_) {
    const py::gil_scoped_acquire gil;
    objects_.presenter.attr("update_shard")();
  }
}

void ModuleBinding::present() {
  if (!has_presenter_) {
    return;
  }
  const py::gil_scoped_acquire gil;
  if (objects_.presented) {
    return;
  }
  const c10::InferenceMode no_inference(false);  // which turns gradients on
  transient_.allocate();
  using Transient = std::optional<std::pair<std::vector<at::Tensor>, std::string>>;
  if (auto made = objects_.presenter.attr("fill")().cast<Transient>()) {
    transient_ = {made->first, std::move(made->second)};
  }
  if (py::object made = objects_.presenter.attr("make")(objects_.unsharded); !made.is_none()) {
    detail::share_version_counter(tensor_of(made), handle());
    objects_.presented = std::move(made);
    replace_in_slots(objects_.handle, objects_.presented);
  }
}

// NOLINTNEXTLINE(*-exception-escape): it only sets keys that the dicts have
void ModuleBinding::withdraw() noexcept {
  if (has_presenter_) {
    const PyGILState_STATE gil = PyGILState_Ensure();
    if (const py::object made = std::exchange(objects_.presented, {})) {
      replace_in_slots(made, objects_.handle);
    }
    PyGILState_Release(gil);
  }
}

void ModuleBinding::release_values() noexcept { transient_.free(); }

void ModuleBinding::add_slot(py::dict parameters, py::object key) {
  std::erase_if(objects_.slots, [&](const Slot& slot) {
    return slot.parameters.is(parameters) && slot.key.equal(key);
  });
  objects_.slots.push_back({std::move(parameters), std::move(key)});
}

void ModuleBinding::replace_in_slots(py::handle from, py::handle to) const {
  const py::gil_scoped_acquire gil;
  for (const Slot& slot : objects_.slots) {
    if (find_in(slot.parameters, slot.key).is(from)) {
      PyObject_SetItem(slot.parameters.ptr(), slot.key.ptr(), to.ptr());
    }
  }
}

void ModuleBinding::set_class(py::handle type) const {
  const py::handle old = py::type::handle_of(objects_.unsharded);
  Py_SET_TYPE(objects_.unsharded.ptr(), reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr()));
  old.dec_ref();
}

py::object ModuleBinding::wrapped(const at::Tensor& local) const {
  return dtensor_helpers().attr("wrap_like")(local, objects_.handle);
}

}  // namespace shardine::python
