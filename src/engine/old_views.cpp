#include "engine/old_views.h"

#include "comm/text.h"
#include "device/memory.h"
#include "device/storage_lock.h"
#include "engine/edits.h"

namespace shardine::detail {
namespace {

at::Tensor all_bytes_of(const c10::Storage& storage) {
  return tensor_on(storage, {static_cast<int64_t>(storage.nbytes())}, {1}, at::kByte);
}

int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

}  // namespace

OldViews::OldViews(const at::Tensor& original, const at::Tensor& shard)
    : shard_version_(version_of(shard)) {
  if (!original.is_meta() && original.numel() > 0 && original.storage().use_count() > 1 &&
      original.storage().nbytes() == original.nbytes() && !is_locked(original)) {
    checksum_ = checksum_of(all_bytes_of(original.storage())).item<int64_t>();
    storage_ = original.storage().getWeakStorageImpl();
  }
}

void OldViews::check(const at::Tensor& shard, const std::string& title) {
  if (storage_.expired()) {
    return;
  }
  const at::Tensor bytes = all_bytes_of(c10::Storage(storage_.lock()));
  const bool is_written = !is_locked(bytes) && checksum_of(bytes).item<int64_t>() != checksum_;
  if (is_written || version_of(shard) != shard_version_) {
    lock(title);
  }
  if (is_written) {
    throw Error(error_text("forward", "a view of the weight ", title,
                           " from before sharding, such ",
                           "as its `.data` or a state dict, was written, and that does not reach ",
                           "the shard. Take the view from the sharded model."));
  }
}

void OldViews::lock(const std::string& title) {
  if (auto storage = storage_.lock()) {
    lock_storage(
        c10::Storage(std::move(storage)),
        error_text("shard", "this tensor is a view of the weight ", title,
                   " from before sharding, and does not follow its training. Take it from ",
                   "the sharded model, or clone() it before sharding to keep the first ",
                   "values."));
  }
  storage_.reset();
}

}  // namespace shardine::detail
