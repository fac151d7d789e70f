#pragma once

// Tensors as Python has them: plain, or a DTensor around a local shard. All of this needs the GIL.

#include "bindings.h"
#include "optim/gradients.h"

#include <deque>
#include <vector>

namespace shardine::python {

/// Throws a TypeError for anything else. It lives as long as the object.
const at::Tensor& tensor_of(py::handle object);

/// The local tensor of a DTensor; null for any other tensor.
py::object local_object(py::handle tensor);

/// `shardine._dtensor`. Importing DTensor takes a second, so programs without one never do.
py::object dtensor_helpers();

/// Keeps Python's tensors alive, so that C++ can borrow them and let go of the GIL.
class Lender {
 public:
  Lender() = default;
  Lender(const Lender&) = delete;
  Lender& operator=(const Lender&) = delete;
  ~Lender();

  /// The tensor, or its local shard.
  const at::Tensor& local(py::handle tensor);
  /// The local shard of its gradient, or an undefined tensor.
  const at::Tensor& local_gradient(py::handle parameter);
  /// Adds a parameter's gradient, with the group that holds it.
  void add_gradient(detail::Gradients& gradients, py::handle parameter);

 private:
  /// Shared by all lenders, each of which owns the entries from its `first` on, so that a step
  /// allocates nothing.
  struct Shelf {
    std::vector<py::handle> objects;
    /// Another thread may free a gradient at any time. A deque keeps references valid.
    std::deque<at::Tensor> gradients;
    size_t gradient_count = 0;
  };
  static Shelf& shelf_of_thread();
  const at::Tensor& keep(const at::Tensor& gradient);

  Shelf& shelf_ = shelf_of_thread();
  size_t first_object_ = shelf_.objects.size();
  size_t first_gradient_ = shelf_.gradient_count;
  py::object last_mesh_;
  py::object last_placements_;
  std::pair<Group, bool> last_holders_;
};

}  // namespace shardine::python
