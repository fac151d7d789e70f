#include "compat/autograd.h"

#include "compat/autograd_internals.h"
#include "compat/hook_errors.h"
#include "compat/tensor.h"

#include <shardine/error.h>

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/core/AutogradState.h>
#include <c10/util/flat_hash_map.h>
#include <c10/util/thread_name.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <limits>
#include <thread>

namespace shardine::detail {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;

void (*translate_peer_error)(const PeerError&) = nullptr;  // NOLINT(*-non-const-global-variables)

class BeforeNode final : public autograd::FunctionPreHook {
 public:
  explicit BeforeNode(std::function<void()> action, uint64_t label = 0)
      : action_(std::move(action)), label_(label) {}
  [[nodiscard]] uint64_t label() const { return label_; }
  variable_list operator()(const variable_list& gradients) override {
    run_hook(action_);
    return gradients;
  }

 private:
  std::function<void()> action_;
  uint64_t label_;
};

/// The last of several hooks runs the action.
class AfterNode final : public autograd::FunctionPostHook {
 public:
  struct Countdown {
    std::atomic<int> left = 0;
    std::function<void()> action;
  };

  explicit AfterNode(std::shared_ptr<Countdown> countdown) : countdown_(std::move(countdown)) {
    ++countdown_->left;
  }
  variable_list operator()(const variable_list& outputs, const variable_list& /*inputs*/) override {
    if (const auto countdown = std::exchange(countdown_, nullptr);
        countdown && --countdown->left == 0) {
      run_hook(countdown->action);
    }
    return outputs;
  }

 private:
  std::shared_ptr<Countdown> countdown_;
};

/// A backward that fails runs no callbacks, but it does destroy them. An accelerator's thread may
/// do that long after `backward()` has returned, while Python exits, so what they own goes first.
class Outcome {
 public:
  Outcome(std::function<void()> done, std::function<void()> failed)
      : done_(std::move(done)), failed_(std::move(failed)) {}
  Outcome(const Outcome&) = delete;
  Outcome& operator=(const Outcome&) = delete;
  ~Outcome() { fail(); }
  void succeed() {
    run_hook(std::exchange(done_, nullptr));
    failed_ = nullptr;
  }
  void fail() {
    done_ = nullptr;
    if (const auto failed = std::exchange(failed_, nullptr)) {
      failed();
    }
  }

 private:
  std::function<void()> done_;
  std::function<void()> failed_;
};

/// Python's nodes are of a class that only libtorch_python knows, so this goes by the type's name.
bool is_builtin(const autograd::Node& node) {
  const std::string_view type = typeid(node).name();
  return type.starts_with("N5torch8autograd") && type.find("Node") == std::string_view::npos;
}

/// Accumulators alone have the largest sequence number, so that they run as soon as they can.
bool is_accumulator(const autograd::Node& node) {
  return node.sequence_nr() == std::numeric_limits<uint64_t>::max();
}

bool is_made_since(const at::TensorBase& tensor, uint64_t first_node) {
  return tensor.grad_fn() && tensor.grad_fn()->sequence_nr() >= first_node;
}

}  // namespace

void run_hook(const std::function<void()>& action) {
  try {
    action();
  } catch (const PeerError& error) {
    if (translate_peer_error != nullptr) {
      translate_peer_error(error);
    }
    throw;
  }
}

autograd::GraphTask& running_backward() {
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Winvalid-offsetof"
  // NOLINTNEXTLINE(*-const-cast): the backward itself is not const
  auto* member = const_cast<char*>(
      reinterpret_cast<const char*>(autograd::get_current_graph_task_exec_info()));
  return *reinterpret_cast<autograd::GraphTask*>(member -
                                                 offsetof(autograd::GraphTask, exec_info_));
#pragma GCC diagnostic pop
}

void translate_peer_errors_of_hooks(void (*translate)(const PeerError&)) {
  translate_peer_error = translate;
}

bool in_backward() { return running_backward_id() != -1; }

int running_backward_id() { return autograd::get_current_graph_task_id(); }

std::function<bool()> watch_running_backward() {
  return [weak = c10::weak_intrusive_ptr(running_backward().future_result_)] {
    const auto result = weak.lock();
    return !result || result->completed();
  };
}

bool in_custom_function() {
  return !c10::AutogradState::get_tls_state().get_fw_grad_mode() &&
         !c10::InferenceMode::is_enabled();
}

bool on_autograd_thread() {
  thread_local const bool is_named_so = c10::getThreadName().starts_with("pt_autograd_");
  return is_named_so && in_backward();  // a thread that a hook starts inherits the name
}

uint64_t next_node_number() { return at::sequence_number::peek(); }

bool before_backward_of(const at::Tensor& output, uint64_t first_node, uint64_t label,
                        const std::function<void()>& reached) {
  bool found = false;
  const auto hook = [&](const at::TensorBase& tensor) {
    if (is_made_since(tensor, first_node)) {
      tensor.grad_fn()->add_pre_hook(std::make_unique<BeforeNode>(reached, label));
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

NodeRange nodes_since(uint64_t first) {
  return {
      .thread = at::RecordFunction::currentThreadId(), .first = first, .end = next_node_number()};
}

BackwardGraph::BackwardGraph(std::span<const at::Tensor> roots) {
  ska::flat_hash_set<const autograd::Node*> seen;
  const auto add = [&](autograd::Node* node) {
    if (node == nullptr || !seen.insert(node).second) {
      return;
    }
    if (!is_accumulator(*node)) {
      nodes_.push_back({.position = {node->thread_id(), node->sequence_nr()}, .node = node});
    } else if (const auto* leaf = dynamic_cast<const autograd::AccumulateGrad*>(node);
               leaf != nullptr && is_python_subclass(leaf->variable)) {
      subclass_leaves_.push_back(leaf->variable);
    }
  };
  for (const at::Tensor& root : roots) {
    add(root.grad_fn().get());
  }
  for (size_t index = 0; index < nodes_.size(); ++index) {  // NOLINT(*-loop-convert): it grows
    for (const autograd::Edge& edge : nodes_[index].node->next_edges()) {
      add(edge.function.get());
    }
  }
  std::ranges::sort(nodes_, {}, &Entry::position);
}

void BackwardGraph::before_entering(const NodeRange& range, uint64_t label,
                                    c10::function_ref<std::function<void()>()> make_hook) const {
  const std::pair first(range.thread, range.first);
  const std::pair end(range.thread, range.end);
  if (nodes_.empty() || end <= nodes_.front().position) {
    return;
  }
  const Entry& last = *(std::ranges::lower_bound(nodes_, end, {}, &Entry::position) - 1);
  const auto has_label = [&](const auto& hook) {
    const auto* ours = dynamic_cast<const BeforeNode*>(hook.get());
    return ours != nullptr && ours->label() == label;
  };
  if (last.position >= first && std::ranges::none_of(last.node->pre_hooks(), has_label)) {
    if (std::function<void()> hook = make_hook()) {
      last.node->add_pre_hook(std::make_unique<BeforeNode>(std::move(hook), label));
    }
  }
}

void after_nodes(uint64_t first, uint64_t end, std::function<void()> done) {
  const auto is_inside = [&](const autograd::Node* node) {
    return node != nullptr && first <= node->sequence_nr() && node->sequence_nr() < end;
  };
  const auto leads_inside = [&](const autograd::Edge& edge) {
    return is_inside(edge.function.get());
  };
  const auto countdown = std::make_shared<AfterNode::Countdown>();
  countdown->action = std::move(done);
  for (autograd::Node* node : running_backward().nodes_in_graph_) {
    if (is_inside(node) && std::ranges::none_of(node->next_edges(), leads_inside)) {
      node->add_post_hook(std::make_unique<AfterNode>(countdown));
    }
  }
}

void at_end_of_backward(std::function<void()> done, std::function<void()> failed) {
  // An accelerator's thread lets go of a failed backward only after its caller has gone on, but it
  // reports the error before. Any other thread may fail while this one still runs a node.
  const auto outcome = std::make_shared<Outcome>(std::move(done), std::move(failed));
  running_backward().future_result_->addCallback(
      [weak = std::weak_ptr(outcome),
       thread = std::this_thread::get_id()](c10::ivalue::Future& result) {
        if (const auto living = weak.lock();
            living && result.hasError() && thread == std::this_thread::get_id()) {
          living->fail();
        }
      },
      /*uses_future=*/true);
  autograd::Engine::get_default_engine().queue_callback([outcome] { outcome->succeed(); });
}

std::unordered_map<const c10::TensorImpl*, uint64_t> foresee_gradients() {
  if (!in_backward() || !running_backward().exec_info_.empty()) {
    return {};
  }
  std::unordered_map<const c10::TensorImpl*, uint64_t> arrivals;
  const auto visit = [&](const autograd::Node* node) {
    if (is_accumulator(*node)) {
      return true;
    }
    for (const autograd::Edge& edge : node->next_edges()) {
      if (const auto* leaf = edge.function && is_accumulator(*edge.function)
                                 ? dynamic_cast<autograd::AccumulateGrad*>(edge.function.get())
                                 : nullptr) {
        uint64_t& last =
            arrivals.try_emplace(leaf->variable.unsafeGetTensorImpl(), node->sequence_nr())
                .first->second;
        last = std::min(last, node->sequence_nr());
      }
    }
    return is_builtin(*node);
  };
  if (!std::ranges::all_of(running_backward().graph_roots_, visit) ||
      !std::ranges::all_of(running_backward().nodes_in_graph_, visit)) {
    arrivals.clear();
  }
  return arrivals;
}

uint64_t foresee_labels() {
  if (!in_backward()) {
    return 0;
  }
  const autograd::GraphTask& backward = running_backward();
  uint64_t sum = 0;
  const auto visit = [&](autograd::Node* node) {
    const auto info = backward.exec_info_.find(node);
    if (!backward.exec_info_.empty() &&
        (info == backward.exec_info_.end() || !info->second.should_execute())) {
      return;
    }
    for (const auto& hook : node->pre_hooks()) {
      if (const auto* ours = dynamic_cast<const BeforeNode*>(hook.get())) {
        sum += ours->label();
      }
    }
  };
  std::ranges::for_each(backward.graph_roots_, visit);
  std::ranges::for_each(backward.nodes_in_graph_, visit);
  return sum;
}

bool has_hidden_graph(const at::Tensor& output) {
  return c10::impl::tls_is_dispatch_key_included(
             c10::DispatchKey::FuncTorchDynamicLayerFrontMode) ||
         output._fw_grad(/*level=*/0).defined();
}

}  // namespace shardine::detail
