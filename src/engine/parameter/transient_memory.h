#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace shardine::detail {

/// The memory of tensors that were made from an unsharded parameter, and that graphs keep. It comes
/// and goes with the parameter's own.
class TransientMemory {
 public:
  TransientMemory() = default;
  /// Nothing else may need their memory. Without it, a read throws `error`.
  TransientMemory(const std::vector<at::Tensor>& tensors, std::string error);

  /// With any values. It does nothing to memory that is there.
  void allocate() const;
  void free() const;

 private:
  std::vector<c10::Storage> storages_;
  std::string error_;
};

}  // namespace shardine::detail
