#include "compat/leaves.h"

#include "base/text.h"
#include "compat/accelerator.h"
#include "compat/autograd.h"
#include "compat/autograd_internals.h"

#include <shardine/error.h>

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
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

/// It acts for as long as its token lives, and not for an edge that brings no gradient.
class BeforeGradient final : public autograd::FunctionPreHook {
 public:
  BeforeGradient(std::function<void()> action, std::weak_ptr<void> token)
      : action_(std::move(action)), token_(std::move(token)) {}
  [[nodiscard]] bool has_expired() const { return token_.expired(); }
  variable_list operator()(const variable_list& gradients) override {
    if (gradients[0].defined() && !has_expired()) {
      run_hook(action_);
    }
    return gradients;
  }

 private:
  std::function<void()> action_;
  std::weak_ptr<void> token_;
};

class AfterGradient final : public autograd::PostAccumulateGradHook {
 public:
  explicit AfterGradient(std::function<void()> action) : action_(std::move(action)) {}
  void operator()(const at::Tensor& /*leaf*/) override { run_hook(action_); }

 private:
  std::function<void()> action_;
};

/// Whether the running backward has just one edge into this node.
bool has_one_edge_into(autograd::Node* node) {
  autograd::GraphTask& backward = running_backward();
  const std::scoped_lock lock(backward.mutex_);
  const auto left = backward.dependencies_.find(node);
  return left != backward.dependencies_.end() && left->second == 1 &&
         !backward.not_ready_.contains(node);
}

/// The accumulator of an unsharded parameter, with an edge to that of its handle.
class AccumulateUnsharded final : public autograd::AccumulateGrad {
 public:
  AccumulateUnsharded(const at::Tensor& unsharded, std::string title)
      : AccumulateGrad(unsharded), title_(std::move(title)) {
    next_edges().emplace_back();
  }

  variable_list apply(variable_list&& gradients) override {
    const auto& wanted = *autograd::get_current_graph_task_exec_info();
    if (const auto handle = wanted.find(next_edge(0).function.get());
        handle != wanted.end() && handle->second.captures_) {
      throw Error(
          error_text("backward", "autograd.grad cannot return the gradient of the sharded weight ",
                     title_, ". Call backward(), with inputs= if you like, and read its .grad."));
    }
    AccumulateGrad::apply(std::move(gradients));
    skip_hooked_handle();
    return variable_list(1);
  }

 private:
  /// Its hooks would be called for the gradient that does not come. The edge has done its work
  /// in this backward, and another through the same graph needs it again.
  void skip_hooked_handle() {
    auto* next = dynamic_cast<autograd::AccumulateGrad*>(next_edge(0).function.get());
    if (next == nullptr ||
        !(has_gradient_hooks(next->variable) || has_post_accumulate_hooks(next->variable)) ||
        !has_one_edge_into(next)) {
      return;
    }
    const auto restore = [self = getptr(), edge = std::exchange(next_edges()[0], {})] {
      self->next_edges()[0] = edge;
    };
    at_end_of_backward(restore, restore);
  }

  std::string title_;
};

}  // namespace

void after_gradient_of(const at::Tensor& leaf, std::function<void()> arrived) {
  autograd::impl::set_post_acc_grad_hooks(leaf,
                                          std::make_unique<AfterGradient>(std::move(arrived)));
}

void set_gradient_sink(const at::Tensor& leaf, std::function<void()> step) {
  autograd::impl::set_post_acc_grad_hooks(
      leaf, step ? std::make_unique<AfterGradient>(std::move(step)) : nullptr);
}

bool has_gradient_sink(const at::Tensor& leaf) {
  return dynamic_cast<AfterGradient*>(autograd::impl::post_acc_grad_hooks(leaf).get()) != nullptr;
}

std::shared_ptr<void> before_gradient_of(const at::Tensor& leaf, std::function<void()> coming) {
  if (!leaf.requires_grad()) {
    return nullptr;
  }
  auto accumulator = std::make_shared<NodePointer>(autograd::impl::grad_accumulator(leaf));
  // A program that keeps its last loss keeps the accumulator too, from step to step.
  std::erase_if((*accumulator)->pre_hooks(), [&](const auto& hook) {
    const auto* ours = dynamic_cast<const BeforeGradient*>(hook.get());
    return ours != nullptr && ours->has_expired() && !is_accumulating_into(leaf);
  });
  (*accumulator)->add_pre_hook(std::make_unique<BeforeGradient>(std::move(coming), accumulator));
  return accumulator;
}

bool is_accumulating_into(const at::Tensor& leaf) {
  const NodePointer running = autograd::get_current_node();
  return running && running == autograd::impl::try_get_grad_accumulator(leaf);
}

bool has_gradient_hooks(const at::Tensor& leaf) { return !autograd::impl::hooks(leaf).empty(); }

at::Tensor run_gradient_hooks(const at::Tensor& leaf, at::Tensor gradient) {
  for (const auto& hook : autograd::impl::hooks(leaf)) {
    gradient = (*hook)({gradient})[0];
  }
  return gradient;
}

bool has_post_accumulate_hooks(const at::Tensor& leaf) {
  return autograd::impl::post_acc_grad_hooks(leaf) != nullptr;
}

void run_post_accumulate_hooks(const at::Tensor& leaf) {
  if (const auto& hook = autograd::impl::post_acc_grad_hooks(leaf)) {
    (*hook)(leaf);
  }
}

std::shared_ptr<void> add_edge_to_handle(const at::Tensor& unsharded, const at::Tensor& handle,
                                         const std::string& title) {
  NodePointer accumulator = autograd::impl::try_get_grad_accumulator(unsharded);
  if (!accumulator) {
    accumulator = make_node<AccumulateUnsharded>(unsharded, title);
    autograd::impl::set_grad_accumulator(
        unsharded, decltype(autograd::AutogradMeta::grad_accumulator_)(accumulator));
  }
  if (accumulator->num_outputs() == 1) {
    accumulator->next_edges()[0] = autograd::impl::gradient_edge(handle);
  }
  return std::make_shared<NodePointer>(std::move(accumulator));
}

void accumulate_on_current_stream(const at::Tensor& leaf) {
  if (const NodePointer accumulator = autograd::impl::try_get_grad_accumulator(leaf);
      accumulator && accumulator->stream() != current_stream(leaf.device())) {
    accumulator->clear_input_metadata();
    accumulator->add_input_metadata(leaf);
  }
}

void remove_stale_edge(const at::Tensor& unsharded, const at::Tensor& handle) {
  const NodePointer accumulator = autograd::impl::try_get_grad_accumulator(unsharded);
  if (accumulator && accumulator->num_outputs() == 1 &&
      accumulator->next_edge(0).function != autograd::impl::try_get_grad_accumulator(handle)) {
    // The running backward lists that node without owning it.
    const auto keep = [stale = std::exchange(accumulator->next_edges()[0], {})] {};
    if (in_backward()) {
      at_end_of_backward(keep, keep);
    }
  }
}

}  // namespace shardine::detail
