#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

namespace shardine::detail {

/// The present state of torch's generators for the CPU and for one more device.
class RandomState {
 public:
  explicit RandomState(at::Device device);
  void restore() const;

 private:
  std::vector<std::pair<at::Generator, at::Tensor>> states_;
};

/// Those generators are afterwards as they were before.
class RandomStateGuard {
 public:
  explicit RandomStateGuard(at::Device device) : before_(device) {}
  RandomStateGuard(const RandomStateGuard&) = delete;
  RandomStateGuard& operator=(const RandomStateGuard&) = delete;
  ~RandomStateGuard() { before_.restore(); }

 private:
  RandomState before_;
};

}  // namespace shardine::detail
