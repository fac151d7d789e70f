#include "engine/parameter/old_views.h"

#include "base/text.h"
#include "compat/storage.h"
#include "device/checksum.h"
#include "device/memory.h"

#include <atomic>
#include <iostream>
#include <utility>

namespace shardine::detail {
namespace {

at::Tensor bytes_in(const c10::Storage& storage, Range range) {
  return tensor_on(storage, {range.size}, {1}, at::kByte, range.begin);
}

void warn_of_old_view(const std::string& title) {
  static std::atomic_flag has_warned;
  if (!has_warned.test_and_set()) {
    std::cerr << error_text(
        "forward", "a view of the weight ", title, " from before sharding is ",
        "still alive. It keeps the unsharded weight in memory, and each forward ",
        "reads that to see writes. Delete such views, as in a state dict.\n");
  }
}

}  // namespace

OldViews::OldViews(const at::Tensor& original, const at::Tensor& shard)
    : shard_version_(version_of(shard)) {
  if (original.is_meta() || original.numel() == 0 || original.storage().use_count() == 1 ||
      !original.is_non_overlapping_and_dense() || is_locked(original)) {
    return;
  }
  if (original.storage().nbytes() == original.nbytes() || original.storage().resizable()) {
    bytes_ = {.begin = original.storage_offset() * original.element_size(),
              .size = static_cast<int64_t>(original.nbytes())};
    checksum_ = checksum_of(bytes_in(original.storage(), bytes_));
    storage_ = original.storage().getWeakStorageImpl();
  }
}

void OldViews::check(const at::Tensor& shard, const std::string& title) {
  if (storage_.expired()) {
    return;
  }
  const c10::Storage storage(storage_.lock());
  if (std::cmp_less(storage.nbytes(), bytes_.begin + bytes_.size)) {
    return;  // its owner has freed it
  }
  const at::Tensor bytes = bytes_in(storage, bytes_);
  const int64_t checksum = is_locked(bytes) ? checksum_ : checksum_of(bytes);
  const bool is_written = std::exchange(checksum_, checksum) != checksum;
  if (is_written || version_of(shard) != shard_version_) {
    lock(title);
  }
  constexpr int64_t kWorthWarning = int64_t{64} << 20;
  bytes_read_ += bytes_.size;
  if (!storage_.expired() && bytes_read_ > std::max(kWorthWarning, 2 * bytes_.size)) {
    warn_of_old_view(title);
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
    if (std::cmp_greater(storage->nbytes(), bytes_.size)) {
      return;
    }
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
