#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <filesystem>
#include <memory>
#include <vector>

namespace shardine {

namespace detail {
class ExportedProgram;
}  // namespace detail

struct ExportedOptions {
  /// The same model, exported after `eval()`. Its graph runs in eval mode, on the weights of the
  /// first file. Without it, eval mode turns off the training flag of each operator that has one,
  /// such as dropout, attention and batch norm, and throws if the graph would still draw random
  /// numbers or write to a buffer.
  std::filesystem::path evaluation = {};
};

/// A model that `torch.export.save` has written. Its submodules, parameters and buffers have the
/// names that they had in Python, and each repeated block is a unit.
class ExportedImpl : public torch::nn::Module {
 public:
  ExportedImpl(const std::filesystem::path& path, const ExportedOptions& options);

  /// The graph's inputs and outputs, flat and in Python's order. An input that was no tensor is
  /// left out, and an output that was None is undefined. It throws for a shape that the graph was
  /// not exported for.
  std::vector<at::Tensor> forward(const std::vector<at::Tensor>& inputs);
  /// For a graph with one input and one output.
  at::Tensor forward(const at::Tensor& input);

 private:
  std::shared_ptr<const detail::ExportedProgram> training_;
  std::shared_ptr<const detail::ExportedProgram> evaluation_;
};
TORCH_MODULE(Exported);

/// Needs no Python, and runs nothing in the file as code. It throws for an operator, a version or a
/// pickled weight that it cannot take. The weights are mapped until the model is sharded, so they
/// may be larger than memory, and the file must stay as it is until then.
[[nodiscard]] Exported load_exported(const std::filesystem::path& path,
                                     const ExportedOptions& options = {});

}  // namespace shardine
