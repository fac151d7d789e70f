#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <utility>
#include <vector>

namespace shardine::detail {

/// The values of a unit's buffers before a forward. A recomputation starts from them and leaves no
/// trace, so that it reads what the forward read, and a norm counts its batch once.
class BufferSnapshot {
 public:
  explicit BufferSnapshot(const std::vector<std::pair<std::string, at::Tensor>>& buffers);

  /// After the forward: forgets the buffers that it has not written.
  void drop_unchanged();
  /// Writes the values back, and returns those that they replace.
  BufferSnapshot restore() const;  // NOLINT(*-nodiscard): the last call needs no result

 private:
  struct Entry {
    at::Tensor buffer;
    at::Tensor values;
    int64_t version;  ///< negative if a write does not show in it
  };

  std::vector<Entry> entries_;
};

}  // namespace shardine::detail
