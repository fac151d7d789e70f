#pragma once

// What Python has as `saved_tensors_hooks`, and LibTorch lacks.

#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <functional>
#include <memory>

namespace shardine::detail {

/// Takes one tensor that autograd saves, and gives it back in the backward.
using SavedTensor = torch::autograd::SavedVariableHooks;

/// While it lives, each tensor that this thread saves for a backward goes to a new `SavedTensor`.
/// The innermost scope counts. It throws in a process whose autograd engine is Python's.
class SavedTensorScope {
 public:
  explicit SavedTensorScope(std::function<std::unique_ptr<SavedTensor>()> make);
  SavedTensorScope(const SavedTensorScope&) = delete;
  SavedTensorScope& operator=(const SavedTensorScope&) = delete;
  ~SavedTensorScope();

  [[nodiscard]] std::unique_ptr<SavedTensor> make() const { return make_(); }

 private:
  std::function<std::unique_ptr<SavedTensor>()> make_;
  const SavedTensorScope* outer_;
};

/// Whether the running backward leaves its graph for another, as with `retain_graph`.
bool backward_keeps_graph();

}  // namespace shardine::detail
