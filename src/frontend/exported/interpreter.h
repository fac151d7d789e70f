#pragma once

// Note [Dtypes of an exported graph]
// `x.to(y.dtype)` is exported as a cast to the dtype that y had then. So under a bf16 policy a
// graph brings fp32 tensors to bf16 weights. Where the operands of a node had one dtype at the
// export and now differ, they get one again: that of the tensor that is written, else of a buffer,
// else of a parameter, else the widest of the activations. Masks and rotary tables thus follow the
// activations, as they do in Python. Until then they keep the precision of the export, also under
// autocast, since transformers leaves its guard against that out of the graph.
// `torch.finfo(x.dtype).min` is fixed too, and would be infinite in half precision. It follows the
// dtype that the model computes in.

#include "frontend/exported/graph.h"

namespace shardine::detail {

/// What holds for all nodes of one forward.
struct ForwardSetting {
  at::Device device = at::kCPU;
  /// Whether a weight or an input has another dtype than at the export.
  bool has_other_dtypes = false;
  /// The narrowest that the weights or autocast have.
  at::ScalarType dtype = at::kFloat;
  /// For each node, whether it runs as in eval mode. It is empty if none does.
  std::vector<bool> is_evaluating = {};
};

/// By slot.
using Values = std::vector<c10::IValue>;

/// Runs the nodes from `begin` to before `end` through torch's dispatcher, and drops each value
/// after its last use.
void run_nodes(const Graph& graph, size_t begin, size_t end, const ForwardSetting& setting,
               Values& values);

c10::IValue evaluate(const Operand& operand, const ForwardSetting& setting, const Values& values);

/// With no finite value beyond the range of `dtype`.
at::Tensor within_range(const at::Tensor& tensor, at::ScalarType dtype);

}  // namespace shardine::detail
