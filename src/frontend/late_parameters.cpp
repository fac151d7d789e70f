#include "frontend/late_parameters.h"

#include "base/text.h"
#include "compat/storage.h"

#include <shardine/detail/unit_module.h>
#include <shardine/error.h>

#include <torch/csrc/jit/api/module.h>

namespace shardine::detail {
namespace {

void refuse_if_late(const TensorSet& sharded, const std::string& prefix, const std::string& key,
                    const at::Tensor& tensor) {
  if (!sharded.contains(tensor.unsafeGetTensorImpl()) && !is_locked(tensor)) {
    throw Error(error_text("shard", "the parameter '", prefix, key, "' was registered after ",
                           "sharding, so nothing would train or save it. Register it before."));
  }
}

void check_tree(const TensorSet& sharded, const std::string& prefix,
                const torch::nn::Module& module) {
  const auto* marker = dynamic_cast<const UnitModule*>(&module);
  const torch::nn::Module& own = marker != nullptr ? marker->inner() : module;
  for (const auto& item : own.named_parameters(/*recurse=*/false)) {
    refuse_if_late(sharded, prefix, item.key(), item.value());
  }
  for (const auto& child : own.named_children()) {
    check_tree(sharded, prefix + child.key() + ".", *child.value());
  }
}

}  // namespace

std::function<void()> late_parameter_check(const torch::nn::Module& module, TensorSet sharded) {
  return [weak = module.weak_from_this(), sharded = std::move(sharded)] {
    if (const auto living = weak.lock()) {
      check_tree(sharded, "", *living);
    }
  };
}

std::function<void()> late_parameter_check(const torch::jit::Module& module, TensorSet sharded) {
  return [module, sharded = std::move(sharded)] {
    for (const auto& [name, tensor] : module.named_parameters()) {
      refuse_if_late(sharded, "", name, tensor);
    }
  };
}

}  // namespace shardine::detail
