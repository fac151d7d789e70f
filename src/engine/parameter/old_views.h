#pragma once

#include "base/range.h"

#include <ATen/core/Tensor.h>

#include <string>

namespace shardine::detail {

/// The memory that a weight had before sharding, where views such as `weight.data` or a state dict
/// keep it alive. They cannot follow the shard. So they are readable as long as the weight keeps
/// its first values and throw afterwards, and a write to them is an error.
class OldViews {
 public:
  OldViews() = default;
  /// Where other tensors live in the same storage, as in a flat buffer, it cannot be locked, and
  /// only writes are seen. Such a storage is left alone if it is a mapped file or NumPy's.
  OldViews(const at::Tensor& original, const at::Tensor& shard);

  /// Before a forward: throws if they were written, and locks them if the `shard` was.
  void check(const at::Tensor& shard, const std::string& title);
  /// The weight is about to change.
  void lock(const std::string& title);

 private:
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_{c10::intrusive_ptr<c10::StorageImpl>()};
  Range bytes_;
  int64_t checksum_ = 0;
  int64_t shard_version_ = 0;
  int64_t bytes_read_ = 0;  ///< by all checks
};

}  // namespace shardine::detail
