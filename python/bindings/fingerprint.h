#pragma once

#include "bindings.h"
#include "compat/attributes.h"

#include <unordered_set>

namespace shardine::python {

/// The identity of every submodule, parameter and buffer's name below some modules. It holds no
/// references: a parameter in it is kept alive by its unit.
class Fingerprint {
 public:
  Fingerprint() = default;
  explicit Fingerprint(const py::list& modules) {
    std::unordered_set<const PyObject*> seen;
    for (const py::handle module : modules) {
      add(module, seen);
    }
  }
  bool operator==(const Fingerprint&) const = default;

 private:
  void add(py::handle module, std::unordered_set<const PyObject*>& seen) {
    static PyObject* const parameters = interned(detail::attribute::kParameters);
    static PyObject* const buffers = interned(detail::attribute::kBuffers);
    static PyObject* const children = interned(detail::attribute::kChildren);
    objects_.insert(objects_.end(), {module.ptr(), Py_TYPE(module.ptr())});
    if (module.is_none() || !seen.insert(module.ptr()).second) {
      return;
    }
    for_each_value(module.attr(parameters),
                   [&](py::handle parameter) { objects_.push_back(parameter.ptr()); });
    if (const py::object mapping = module.attr(buffers); PyDict_Check(mapping.ptr())) {
      for (const auto item : py::reinterpret_borrow<py::dict>(mapping)) {
        objects_.push_back(item.first.ptr());
      }
    }
    for_each_value(module.attr(children), [&](py::handle child) { add(child, seen); });
  }

  static void for_each_value(const py::object& mapping, const auto& action) {
    if (PyDict_Check(mapping.ptr())) {
      for (const auto item : py::reinterpret_borrow<py::dict>(mapping)) {
        action(item.second);
      }
    }
  }

  std::vector<const void*> objects_;
};

}  // namespace shardine::python
