#include "engine/parameter/lockable_storage.h"

#include "compat/storage.h"
#include "device/memory.h"

namespace shardine::detail {

LockableStorage::LockableStorage(at::Device device, size_t bytes, std::string error)
    : storage_(storage_on(at::DataPtr(nullptr, device), bytes)), error_(std::move(error)) {
  lock();
}

void LockableStorage::set_error(std::string error) {
  error_ = std::move(error);
  if (!memory_.defined()) {
    lock();
  }
}

void LockableStorage::unlock(const at::Tensor& memory) {
  take_memory_back();
  unlock_storage(storage_);
  memory_ = memory;
  storage_.set_data_ptr_noswap(
      borrowed_memory(memory_.mutable_data_ptr(), exported_, storage_.device()));
}

void LockableStorage::lock() {
  take_memory_back();
  storage_.set_data_ptr_noswap(exported_ ? borrowed_memory(nullptr, exported_, storage_.device())
                                         : at::DataPtr(nullptr, storage_.device()));
  lock_storage(storage_, error_);
}

// `numpy()` keeps the storage and a raw pointer, and makes the storage unresizable to protect it.
void LockableStorage::take_memory_back() {
  const at::Tensor memory = std::exchange(memory_, {});
  if (storage_.use_count() <= 2) {  // this object and the parameter's tensor
    exported_.reset();
  } else if (!storage_.resizable() && memory.defined()) {
    exported_ = exported_ ? exported_ : std::make_shared<std::vector<at::Tensor>>();
    exported_->push_back(memory);
  }
  set_resizable(storage_, true);
}

}  // namespace shardine::detail
