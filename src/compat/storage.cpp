#include "compat/storage.h"

#include <ATen/EmptyTensor.h>
#include <torch/headeronly/version.h>

#include <tuple>

namespace shardine::detail {

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 13
// These releases can lock a storage but have no call to unlock it. An explicit instantiation may
// name a private member.
bool c10::StorageImpl::* lock_flag();
template <bool c10::StorageImpl::* kMember>
struct LockFlag {
  friend bool c10::StorageImpl::* lock_flag() { return kMember; }
};
template struct LockFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

void unlock_storage(const c10::Storage& storage) {
  storage.unsafeGetStorageImpl()->*lock_flag() = false;
}
#else
void unlock_storage(const c10::Storage& storage) {
  storage.unsafeGetStorageImpl()->clear_data_ptr_access_error_msg_();
}
#endif

void lock_storage(const c10::Storage& storage, const std::string& text) {
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(text);
}

bool is_locked(const at::Tensor& tensor) {
  try {
    if (tensor.has_storage()) {
      std::ignore = tensor.storage().data();
    }
    return false;
  } catch (const c10::Error&) {
    return true;
  }
}

void* unchecked_data(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
}

void set_resizable(const c10::Storage& storage, bool resizable) {
  storage.unsafeGetStorageImpl()->set_resizable(resizable);
}

size_t bytes_needed_by(const at::Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size(),
                                          tensor.storage_offset());
}

}  // namespace shardine::detail
