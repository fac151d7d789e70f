#pragma once

// For the Python bindings alone.

#include <torch/csrc/Exceptions.h>

#include <string>

namespace shardine::detail {

/// torch translates what leaves a backward by itself, and makes a `RuntimeError` of any exception
/// that it does not know. This one it raises with the given Python type.
class ErrorOfPythonType final : public torch::PyTorchError {
 public:
  ErrorOfPythonType(PyObject* type, std::string text)
      : PyTorchError(std::move(text)), type_(type) {}
  PyObject* python_type() override { return type_; }

 private:
  PyObject* type_;
};

}  // namespace shardine::detail
