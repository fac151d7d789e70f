#pragma once

#include "device/checksum_kernel.h"
#include "device/streams.h"

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

namespace shardine::detail {

/// A checksum of a tensor of bytes, at the speed of memory. The host waits for an accelerator.
int64_t checksum_of(const at::Tensor& bytes);

/// A checksum that may still be on its way from an accelerator.
class Checksum {
 public:
  explicit Checksum(int64_t known) : known_(known) {}
  Checksum(at::Tensor on_host, int64_t index, Mark arrival)
      : on_host_(std::move(on_host)), index_(index), arrival_(std::move(arrival)) {}

  [[nodiscard]] bool has_arrived() const { return !arrival_ || arrival_->query(); }
  /// Waits until it has.
  [[nodiscard]] int64_t get() const;

 private:
  int64_t known_ = 0;
  at::Tensor on_host_;
  int64_t index_ = 0;
  Mark arrival_;
};

/// The first `size` bytes of a matrix of bytes, row after row. Its rows need not be adjacent.
struct ByteRows {
  static ByteRows of(const at::Tensor& bytes);

  at::Tensor matrix;
  int64_t size;
};

/// Queues their checksums on the current stream of their accelerator, and does not wait.
std::vector<Checksum> start_checksums(std::span<const ByteRows> all);

/// For a plugin. Without a kernel, ATen's operations compute the same, slowly.
void register_checksum_kernel(c10::DeviceType type, checksums::Launcher launcher);

}  // namespace shardine::detail
