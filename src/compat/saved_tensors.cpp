#include "compat/saved_tensors.h"

#include "base/text.h"

#include <shardine/error.h>

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include <mutex>

namespace shardine::detail {
namespace {

using AutogradEngine = torch::autograd::Engine;

thread_local const SavedTensorScope* innermost_scope = nullptr;

/// Autograd asks the default engine for hooks. This one answers, and leaves backwards to torch's
/// own, which has the accelerators' threads. The arguments of `execute` differ between versions.
template <typename Execute = decltype(&AutogradEngine::execute)>
class HookingEngine;

template <typename Result, typename... Arguments>
class HookingEngine<Result (AutogradEngine::*)(Arguments...)> final : public AutogradEngine {
 public:
  Result execute(Arguments... arguments) override {
    return get_base_engine().execute(arguments...);
  }
  std::unique_ptr<SavedTensor> get_default_saved_variable_hooks() override {
    return innermost_scope != nullptr ? innermost_scope->make() : nullptr;
  }
};

AutogradEngine& hooking_engine() {
  static auto* const kEngine = new HookingEngine<>;  // other statics may run a backward
  return *kEngine;
}

void install_hooking_engine() {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const AutogradEngine* present = &AutogradEngine::get_default_engine();
  if (present == &AutogradEngine::get_base_engine()) {
    torch::autograd::set_default_engine_stub(hooking_engine);
  } else if (present != &hooking_engine()) {
    throw Error(error_text("forward", "recompute needs LibTorch's own autograd engine, and this ",
                           "process has another, such as Python's. Shard the model from Python."));
  }
}

}  // namespace

SavedTensorScope::SavedTensorScope(std::function<std::unique_ptr<SavedTensor>()> make)
    : make_(std::move(make)), outer_(innermost_scope) {
  install_hooking_engine();
  innermost_scope = this;
}

SavedTensorScope::~SavedTensorScope() { innermost_scope = outer_; }

bool backward_keeps_graph() { return torch::autograd::get_current_graph_task_keep_graph(); }

}  // namespace shardine::detail
