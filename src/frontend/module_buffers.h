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

/// What lists a module's buffers at each forward, for as long as the module lives. One that is on
/// the meta device now is unfilled, until it has been filled.
std::function<Buffers()> buffer_lister(const torch::nn::Module& module);
std::function<Buffers()> buffer_lister(const torch::jit::Module& module);

}  // namespace shardine::detail
