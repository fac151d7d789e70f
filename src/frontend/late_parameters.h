#pragma once

#include <c10/core/TensorImpl.h>

#include <functional>
#include <unordered_set>

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace torch::jit {
struct Module;
}  // namespace torch::jit

namespace shardine::detail {

using TensorSet = std::unordered_set<const c10::TensorImpl*>;

/// What throws if the module has got a parameter that is none of these, and is not sharded by
/// itself. Nothing would average, step or save it.
std::function<void()> late_parameter_check(const torch::nn::Module& module, TensorSet sharded);
std::function<void()> late_parameter_check(const torch::jit::Module& module, TensorSet sharded);

}  // namespace shardine::detail
