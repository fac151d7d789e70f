#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

namespace shardine::detail {

/// A storage object that stays the same while the memory behind it comes and goes. Without memory
/// it is locked: reading it throws an error.
class LockableStorage {
 public:
  /// It starts locked.
  LockableStorage(at::Device device, size_t bytes, std::string error);
  LockableStorage(const LockableStorage&) = delete;
  LockableStorage& operator=(const LockableStorage&) = delete;
  /// Locks it, for the graphs that outlive this object.
  ~LockableStorage() { lock(); }

  [[nodiscard]] const c10::Storage& get() const { return storage_; }
  /// Undefined while it is locked.
  [[nodiscard]] const at::Tensor& memory() const { return memory_; }
  /// The text that a read throws while it is locked.
  void set_error(std::string error);
  void unlock(const at::Tensor& memory);
  void lock();

 private:
  void take_memory_back();

  c10::Storage storage_;
  std::string error_;
  at::Tensor memory_;
  /// Earlier memory that a NumPy array may still point into.
  std::shared_ptr<std::vector<at::Tensor>> exported_;
};

}  // namespace shardine::detail
