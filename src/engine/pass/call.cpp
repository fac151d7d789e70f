#include "engine/pass/call.h"

namespace shardine::detail {

bool Call::shares_storage_with(const at::Tensor& tensor) {
  for (; listed_ < parameters.size(); ++listed_) {
    storages_.insert(parameters[listed_]->unsharded().storage().unsafeGetStorageImpl());
  }
  return (tensor.has_storage() && storages_.contains(tensor.storage().unsafeGetStorageImpl())) ||
         (lender && lender->shares_storage_with(tensor));
}

void Call::copy_views(std::span<at::Tensor> outputs) {
  for (at::Tensor& output : outputs) {
    if (shares_storage_with(output)) {
      output = output.clone();
    }
  }
}

}  // namespace shardine::detail
