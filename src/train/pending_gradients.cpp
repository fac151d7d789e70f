#include "train/pending_gradients.h"

#include "checkpoint/reading/opening.h"
#include "device/memory.h"

namespace shardine::detail {
namespace {

void for_each_gradient_name(const std::vector<optim::Optimizer*>& optimizers, const auto& action) {
  for (size_t i = 0; i < optimizers.size(); ++i) {
    size_t index = 0;
    for (const Shard& parameter : optimizers[i]->parameters()) {
      action(c10::str("trainer.gradient.", i, ".", index++), parameter);
    }
  }
}

}  // namespace

void add_pending_gradients(State& state, const std::vector<optim::Optimizer*>& optimizers) {
  for_each_gradient_name(optimizers, [&](const std::string& name, const Shard& parameter) {
    if (parameter.local().grad().defined()) {
      state.push_back({name, parameter.grad()});
    }
  });
}

void load_pending_gradients(const std::filesystem::path& checkpoint,
                            const std::vector<optim::Optimizer*>& optimizers, const Group& group) {
  const Source source = as_error("fit", [&] { return open_checkpoint(local_store(), checkpoint); });
  State gradients;
  for_each_gradient_name(optimizers, [&](const std::string& name, const Shard& parameter) {
    if (source.manifest().items.contains(name)) {
      const at::Tensor& local = parameter.local();
      local.mutable_grad() = new_like(local.detach(), local.scalar_type());
      gradients.push_back({name, parameter.grad()});
    }
  });
  if (!gradients.empty()) {
    load(checkpoint, gradients, {.group = group});
  }
}

}  // namespace shardine::detail
