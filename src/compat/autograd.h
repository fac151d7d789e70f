#pragma once

// What the engine asks of autograd's graph, and of a running backward.

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <functional>
#include <span>
#include <unordered_map>
#include <vector>

namespace shardine::detail {

/// Whether this thread is running a node of some backward.
bool in_backward();
/// That backward's number. No other has it.
int running_backward_id();
/// Returns a test, for any thread, of whether that backward has ended or failed.
std::function<bool()> watch_running_backward();

/// Whether this thread is in the forward of a custom autograd function, which has gradients off
/// although a backward may follow.
bool in_custom_function();

/// Whether this is one of the threads on which autograd runs the nodes of an accelerator.
bool on_autograd_thread();

/// The sequence number that the next autograd node of this thread will get.
uint64_t next_node_number();

/// Calls `reached` before a backward runs the node that made `output`, unless that node is older
/// than `first_node`. Returns whether there was such a node.
bool before_backward_of(const at::Tensor& output, uint64_t first_node, uint64_t label,
                        const std::function<void()>& reached);
/// The sum of the labels of those hooks that the running backward will call, as far as its graph
/// shows them.
uint64_t foresee_labels();

/// The nodes that one thread has made, by their sequence numbers.
struct NodeRange {
  uint64_t thread = 0;
  uint64_t first = 0;
  uint64_t end = 0;
};
NodeRange nodes_since(uint64_t first);

/// The nodes that a backward from `roots` may run. It must not outlive the roots.
class BackwardGraph {
 public:
  explicit BackwardGraph(std::span<const at::Tensor> roots);

  /// Puts a hook before the node of `range` that would run first, unless that has one with this
  /// label. `make_hook` may return none.
  void before_entering(const NodeRange& range, uint64_t label,
                       c10::function_ref<std::function<void()>()> make_hook) const;
  /// The leaves that are of a Python subclass, such as DTensor.
  [[nodiscard]] const std::vector<at::Tensor>& subclass_leaves() const { return subclass_leaves_; }

 private:
  struct Entry {
    std::pair<uint64_t, uint64_t> position;  ///< its thread and sequence number
    torch::autograd::Node* node;
  };

  std::vector<Entry> nodes_;
  std::vector<at::Tensor> subclass_leaves_;
};

/// Calls `done` once the running backward has run its nodes with sequence numbers from `first` to
/// before `end`, if it has any. The gradients that the last one returns are still on their way.
void after_nodes(uint64_t first, uint64_t end, std::function<void()> done);

/// Calls `done` when the running backward ends, or `failed` if it or `done` throws. It then
/// destroys both.
void at_end_of_backward(std::function<void()> done, std::function<void()> failed);

/// For each leaf of the running backward, the sequence number of the node after which its gradient
/// arrives, once and complete; larger numbers come first. It is empty where that cannot be known:
/// with `inputs=`, or with a node of the user's own, which may run a backward inside itself.
std::unordered_map<const c10::TensorImpl*, uint64_t> foresee_gradients();

/// Whether a transform such as vmap or forward-mode AD is wrapping or extending this output, so
/// that it has a graph that its `grad_fn` does not show.
bool has_hidden_graph(const at::Tensor& output);

}  // namespace shardine::detail
