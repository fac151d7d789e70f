#pragma once

// Tensors as Python has them: plain, or a DTensor around local rows. All of this needs the GIL.

#include "bindings.h"
#include "optim/gradients.h"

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

  /// The tensor, or its local rows.
  const at::Tensor& local(py::handle tensor);
  /// The local rows of its gradient, or an undefined tensor.
  const at::Tensor& local_gradient(py::handle parameter);
  /// Adds a parameter's gradient, with the groups that it is cut over.
  void add_gradient(detail::Gradients& gradients, py::handle parameter);

 private:
  /// Shared by all lenders, each of which owns the entries from `first_` on, so that a step
  /// allocates nothing.
  static std::vector<py::handle>& lent();

  size_t first_ = lent().size();
  py::object last_mesh_;
  py::object last_placements_;
  std::vector<Group> last_groups_;
};

}  // namespace shardine::python
