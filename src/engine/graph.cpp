#include "engine/graph.h"

#include <shardine/error.h>

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

namespace shardine::detail {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;

// torch 2.11 holds nodes by shared_ptr, later releases by intrusive_ptr.
using NodePointer = decltype(autograd::Edge::function);

template <typename T, typename Pointer = NodePointer, typename... Arguments>
Pointer make_node(Arguments&&... arguments) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>) {
    return std::make_shared<T>(std::forward<Arguments>(arguments)...);
  } else {
    return c10::make_intrusive<T>(std::forward<Arguments>(arguments)...);
  }
}

class BeforeNode final : public autograd::FunctionPreHook {
 public:
  explicit BeforeNode(std::function<void()> action) : action_(std::move(action)) {}
  variable_list operator()(const variable_list& gradients) override {
    action_();
    return gradients;
  }

 private:
  std::function<void()> action_;
};

class AfterGradient final : public autograd::PostAccumulateGradHook {
 public:
  explicit AfterGradient(std::function<void()> action) : action_(std::move(action)) {}
  void operator()(const at::Tensor& /*leaf*/) override { action_(); }

 private:
  std::function<void()> action_;
};

/// A backward that fails runs no callbacks, but it does destroy them.
class Outcome {
 public:
  Outcome(std::function<void()> done, std::function<void()> failed)
      : done_(std::move(done)), failed_(std::move(failed)) {}
  Outcome(const Outcome&) = delete;
  Outcome& operator=(const Outcome&) = delete;
  ~Outcome() {
    if (failed_) {
      failed_();
    }
  }
  void succeed() {
    done_();
    failed_ = nullptr;
  }

 private:
  std::function<void()> done_;
  std::function<void()> failed_;
};

/// Leads to the leaves and gives them nothing. A selective backward runs it only if it wants one.
class Tripwire final : public autograd::Node {
 public:
  Tripwire(autograd::edge_list leaves, std::string text)
      : Node(std::move(leaves)), text_(std::move(text)) {
    add_input_metadata(undefined_input());
  }
  [[nodiscard]] std::string name() const override { return "ShardedParameters"; }

 protected:
  variable_list apply(variable_list&& /*gradients*/) override {  // NOLINT(*-not-moved)
    if (!autograd::get_current_graph_task_exec_info()->empty()) {
      throw Error(text_);
    }
    return variable_list(num_outputs());
  }

 private:
  std::string text_;
};

/// Passes a gradient on, and has a second edge to the tripwire.
class Fork final : public autograd::Node {
 public:
  Fork(const at::Tensor& output, const NodePointer& tripwire)
      : Node(autograd::edge_list{autograd::impl::gradient_edge(output), {tripwire, 0}}) {
    add_input_metadata(output);
  }
  [[nodiscard]] std::string name() const override { return "ShardedOutput"; }

 protected:
  variable_list apply(variable_list&& gradients) override {  // NOLINT(*-not-moved)
    return {std::move(gradients[0]), at::Tensor()};
  }
};

bool is_made_since(const at::TensorBase& tensor, uint64_t first_node) {
  return tensor.grad_fn() && tensor.grad_fn()->sequence_nr() >= first_node;
}

}  // namespace

bool in_backward() { return autograd::get_current_graph_task_id() != -1; }

uint64_t next_node_number() { return at::sequence_number::peek(); }

bool before_backward_of(const at::Tensor& output, uint64_t first_node,
                        const std::function<void()>& reached) {
  bool found = false;
  const auto hook = [&](const at::TensorBase& tensor) {
    if (is_made_since(tensor, first_node)) {
      tensor.grad_fn()->add_pre_hook(std::make_unique<BeforeNode>(reached));
      found = true;
    }
  };
  hook(output);
  if (output.is_view()) {
    hook(
        output._base());  // an edit in place drops a view's node from the graph, but not its base's
  }
  return found;
}

void after_gradient_of(const at::Tensor& leaf, std::function<void()> arrived) {
  autograd::impl::set_post_acc_grad_hooks(leaf,
                                          std::make_unique<AfterGradient>(std::move(arrived)));
}

void at_end_of_backward(std::function<void()> done, std::function<void()> failed) {
  autograd::Engine::get_default_engine().queue_callback(
      [outcome = std::make_shared<Outcome>(std::move(done), std::move(failed))] {
        outcome->succeed();
      });
}

void refuse_selective_backward(std::span<const at::Tensor> outputs, uint64_t first_node,
                               const std::vector<at::Tensor>& leaves, std::string text) {
  autograd::edge_list edges;
  for (const at::Tensor& leaf : leaves) {
    // A hook would be called with the missing gradient.
    if (leaf.requires_grad() && autograd::impl::hooks(leaf).empty() &&
        !autograd::impl::post_acc_grad_hooks(leaf)) {
      edges.push_back(autograd::impl::gradient_edge(leaf));
    }
  }
  const NodePointer tripwire = make_node<Tripwire>(std::move(edges), std::move(text));
  for (const at::Tensor& output : outputs) {
    if (is_made_since(output, first_node) && !output.retains_grad()) {
      autograd::impl::set_gradient_edge(output, {make_node<Fork>(output, tripwire), 0});
    }
  }
}

}  // namespace shardine::detail
