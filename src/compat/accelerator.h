#pragma once

// Devices and streams of any type of accelerator, without the headers of its backend.

#include <c10/core/impl/VirtualGuardImpl.h>

namespace shardine::detail {

/// 0 if the program links no backend for this type.
inline int device_count(c10::DeviceType type) {
  return c10::impl::hasDeviceGuardImpl(type) ? c10::impl::VirtualGuardImpl(type).deviceCount() : 0;
}

inline c10::Device current_device(c10::DeviceType type) {
  return c10::impl::VirtualGuardImpl(type).getDevice();
}

inline void set_current_device(c10::Device device) {
  c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
}

/// Once this memory is freed, its allocator waits for that stream before it uses it again.
inline void record_stream(const c10::DataPtr& memory, const c10::Stream& stream) {
  c10::impl::VirtualGuardImpl(stream.device_type()).recordDataPtrOnStream(memory, stream);
}

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// The next one of torch's pool.
inline c10::Stream high_priority_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type())
      .getStreamFromGlobalPool(device, /*isHighPriority=*/true);
}

}  // namespace shardine::detail
