#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

namespace shardine {

/// `torch.autocast` for C++: while it lives, this thread's operations on that type of device run in
/// `dtype` where torch holds that safe. Put it around the forward and the loss, not the backward or
/// the step.
class Autocast {
 public:
  /// Throws `std::invalid_argument` unless `dtype` is bf16 or fp16.
  Autocast(c10::DeviceType device, c10::ScalarType dtype, bool enabled = true);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  c10::DeviceType device_;
  c10::ScalarType outer_dtype_;
  bool was_enabled_;
};

}  // namespace shardine
