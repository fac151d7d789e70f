#pragma once

// For the sources of compat that put hooks into autograd.

#include <functional>

namespace torch::autograd {
struct GraphTask;
}  // namespace torch::autograd

namespace shardine::detail {

/// Runs the action of a hook. See compat/hook_errors.h.
void run_hook(const std::function<void()>& action);

/// torch gives out only one member of it.
torch::autograd::GraphTask& running_backward();

}  // namespace shardine::detail
