#include "frontend/module_buffers.h"

#include "engine/parameter/unfilled.h"

#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>

namespace shardine::detail {
namespace {

struct BufferSlot {
  std::string name;
  std::function<at::Tensor()> tensor;
  std::function<bool()> is_training;
  bool may_be_unfilled = tensor().defined() && tensor().is_meta();
};

std::function<Buffers()> lister_of(std::vector<BufferSlot> slots) {
  return [slots = std::move(slots)]() mutable {
    Buffers buffers;
    buffers.reserve(slots.size());
    for (BufferSlot& slot : slots) {
      slot.may_be_unfilled = slot.may_be_unfilled && is_unfilled(slot.tensor());
      buffers.push_back({slot.name, slot.tensor(), slot.is_training(), slot.may_be_unfilled});
    }
    return buffers;
  };
}

void add_slots(const std::shared_ptr<const torch::nn::Module>& module, const std::string& prefix,
               std::vector<BufferSlot>& slots) {
  for (const auto& item : module->named_buffers(/*recurse=*/false)) {
    slots.push_back({prefix + item.key(), [tensor = item.value()] { return tensor; },
                     [module] { return module->is_training(); }});
  }
  for (const auto& child : module->named_children()) {
    add_slots(child.value(), prefix + child.key() + ".", slots);
  }
}

}  // namespace

std::function<Buffers()> buffer_lister(const torch::nn::Module& module) {
  std::vector<BufferSlot> slots;
  add_slots({std::shared_ptr<void>(), &module}, "", slots);  // the caller owns the root
  return lister_of(std::move(slots));
}

std::function<Buffers()> buffer_lister(const torch::jit::Module& module) {
  std::vector<BufferSlot> slots;
  for (const auto& [path, owner] : module.named_modules()) {
    for (const auto& buffer : owner.named_buffers(/*recurse=*/false)) {
      slots.push_back({path.empty() ? buffer.name : path + "." + buffer.name,
                       [owner, key = buffer.name] { return owner.attr(key).toTensor(); },
                       [owner] { return owner.is_training(); }});
    }
  }
  return lister_of(std::move(slots));
}

}  // namespace shardine::detail
