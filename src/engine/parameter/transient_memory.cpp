#include "engine/parameter/transient_memory.h"

#include "compat/storage.h"

#include <c10/core/DeviceGuard.h>

namespace shardine::detail {

TransientMemory::TransientMemory(const std::vector<at::Tensor>& tensors, std::string error)
    : error_(std::move(error)) {
  for (const at::Tensor& tensor : tensors) {
    if (tensor.has_storage() && tensor.storage().allocator() != nullptr) {
      storages_.push_back(tensor.storage());
    }
  }
}

void TransientMemory::allocate() const {
  for (const c10::Storage& storage : storages_) {
    if (unchecked_data(storage) == nullptr) {
      const c10::DeviceGuard on_device(storage.device());
      at::DataPtr memory = storage.allocator()->allocate(storage.nbytes());
      unlock_storage(storage);
      storage.set_data_ptr_noswap(std::move(memory));
    }
  }
}

void TransientMemory::free() const {
  for (const c10::Storage& storage : storages_) {
    storage.set_data_ptr_noswap(at::DataPtr(nullptr, storage.device()));
    lock_storage(storage, error_);
  }
}

}  // namespace shardine::detail
