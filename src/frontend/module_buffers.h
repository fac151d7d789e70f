#pragma once

#include "engine/buffers.h"

#include <functional>

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace torch::jit {
struct Module;
}  // namespace torch::jit

namespace shardine::detail {

/// What lists a module's buffers at each forward, for as long as the module lives. It throws for
/// one that is on the meta device now, until that has been filled.
std::function<Buffers()> buffer_lister(const torch::nn::Module& module);
std::function<Buffers()> buffer_lister(const torch::jit::Module& module);

}  // namespace shardine::detail
