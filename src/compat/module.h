#pragma once

#include <torch/nn/module.h>

namespace shardine::detail {

/// The protected members through which `AnyModule` fills in a forward's default arguments, so that
/// a wrapper can ask the module that it wraps.
struct DefaultArguments : torch::nn::Module {
  static constexpr auto kHas = &DefaultArguments::_forward_has_default_args;
  static constexpr auto kRequired = &DefaultArguments::_forward_num_required_args;
  static constexpr auto kPopulate = &DefaultArguments::_forward_populate_default_args;
};

}  // namespace shardine::detail
