#pragma once

#include "engine/parameter/binding.h"
#include "engine/parameter/transient_memory.h"
#include "tensors.h"

#include <string>
#include <vector>

namespace shardine::python {

/// A parameter of a Python module. The module shows a DTensor, except while it computes.
///
/// It holds the Python objects and not their tensors: `Module.to` swaps a DTensor's contents, which
/// torch allows only if nothing else holds them.
class ModuleBinding final : public detail::Binding {
 public:
  /// `presenter` is None, or a `shardine._presenters.Presenter`. With one, the module computes with
  /// what that makes, and never shows `unsharded`.
  ModuleBinding(py::object handle, py::object unsharded, py::object idle_class,
                py::object presenter);
  ~ModuleBinding() override;

  [[nodiscard]] const at::Tensor& handle() const override {
    return THPVariable_Unpack(objects_.handle.ptr());
  }
  [[nodiscard]] at::Tensor local_of(const at::Tensor& tensor) const override;
  [[nodiscard]] at::Tensor gradient_on(const at::Tensor& local) const override;
  [[nodiscard]] at::Tensor new_gradient(const detail::ParameterStorage& storage) override;
  void forget_last_gradient() override;

  void show_unsharded() override;
  void show_shard() override;
  void set_idle(bool is_idle) override;

  void update_shard() override;
  void present() override;
  void withdraw() noexcept override;
  void release_values() noexcept override;

  /// A place where a module keeps this parameter.
  void add_slot(py::dict parameters, py::object key);
  /// What the presenter has made, while the module shows it, or else None.
  [[nodiscard]] py::object presented() const {
    return objects_.presented ? objects_.presented : py::none();
  }

 private:
  struct Slot {
    py::dict parameters;
    py::object key;
  };
  struct Objects {
    py::object handle;
    py::object unsharded;
    py::object plain_class;
    /// A subclass that sees each use. A forward computes with the plain one, and pays nothing for
    /// it.
    py::object idle_class;
    py::object presenter;
    py::object presented = {};
    py::object last_gradient = {};
    std::vector<Slot> slots = {};
  };

  /// A slot that the user has given another parameter is left alone.
  void replace_in_slots(py::handle from, py::handle to) const;
  /// As an assignment to `__class__`, without its comparison of the two layouts.
  void set_class(py::handle type) const;
  [[nodiscard]] py::object wrapped(const at::Tensor& local) const;

  bool has_presenter_;
  Objects objects_;
  detail::TransientMemory transient_;
};

}  // namespace shardine::python
