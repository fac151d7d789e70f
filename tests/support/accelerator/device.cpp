// What c10 asks of a device: streams, events and memory.

#include "timeline.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/Allocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <csignal>
#include <cstring>

namespace simulated {
namespace {

c10::Device the_device() {
  return {c10::kPrivateUse1, static_cast<c10::DeviceIndex>(Current::device)};
}

c10::Device with_index(c10::Device device) { return device.has_index() ? device : the_device(); }

c10::Stream stream_numbered(c10::Device device, int id) {
  return c10::Stream(c10::Stream::UNSAFE, with_index(device), id);
}

int number_of(const c10::Stream& stream) {
  return (stream.device_index() * kStreamsPerDevice) + static_cast<int>(stream.id());
}

void free_block(void* data) { Timeline::get()->free(data); }

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kPrivateUse1; }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = the_device();
    setDevice(device);
    return before;
  }
  c10::Device getDevice() const override { return the_device(); }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < kDevices, "there is no device ", device);
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    Current::device = static_cast<uint8_t>(with_index(device).index());
  }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }

  c10::Stream getStream(c10::Device device) const override {
    return stream_numbered(device, Current::streams.at(with_index(device).index()));
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return stream_numbered(device, 0);
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return getStreamFromGlobalPool(device, false);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool is_urgent) const override {
    constexpr int kPool = (kBackendStream - 1) / 2;  // one for each priority
    static std::array<int, 2> handed_out{};
    const int pool = is_urgent ? 1 : 0;
    return stream_numbered(device, 1 + (pool * kPool) + (handed_out.at(pool)++ % kPool));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_numbered(
        stream.device(),
        std::exchange(Current::streams.at(stream.device_index()), static_cast<int>(stream.id())));
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    if (memory.get_deleter() == free_block) {  // as CUDA's allocator ignores memory of others
      Timeline::get()->record_stream(memory.get(), number_of(stream));
    }
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    destroyEvent(*event, 0);
    *event = new Clock(Timeline::get()->now(number_of(stream)));
  }
  bool queryEvent(void* event) const override {
    return Timeline::get()->is_done(*static_cast<Clock*>(event));
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Clock*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (const auto timeline = Timeline::get(); !timeline->drops_this_wait()) {
      timeline->wait(number_of(stream), *static_cast<Clock*>(event));
    }
  }
  void synchronizeEvent(void* event) const override {
    if (const auto timeline = Timeline::get(); !timeline->drops_this_wait()) {
      ++timeline->counts.event_waits;
      timeline->wait_on_host(*static_cast<Clock*>(event));
    }
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    Timeline::get()->drain(number_of(stream));
  }
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override { simulated_synchronize(); }
};

class Allocator final : public c10::Allocator {
 public:
  explicit Allocator(bool is_pinned) : is_pinned_(is_pinned) {}

  c10::DataPtr allocate(size_t bytes) override {
    void* data = Timeline::get()->allocate(bytes, is_pinned_);
    return {data, data, free_block, is_pinned_ ? c10::Device(c10::kCPU) : the_device()};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }

 private:
  bool is_pinned_;
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return the_device().index(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    const c10::DeviceGuard guard(storage.device());
    c10::DataPtr memory = storage.allocator()->allocate(bytes);
    if (const size_t kept = std::min(bytes, storage.nbytes()); kept > 0) {
      std::memcpy(memory.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(bytes);
  }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  at::Device getDeviceFromPtr(void* /*data*/) const override { return the_device(); }
  bool isPinnedPtr(const void* data) const override { return Timeline::get()->is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* const allocator = new Allocator(/*is_pinned=*/true);
    return allocator;
  }
  // Its random numbers are drawn on the CPU.
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }
};

void on_fault(int signal, siginfo_t* info, void* /*context*/) {
  if (!Timeline::get()->note_fault(info->si_addr)) {
    std::ignore = std::signal(signal, SIG_DFL);
  }
}

}  // namespace
}  // namespace simulated

void simulated_install() {
  c10::register_privateuse1_backend("simulated");
  const c10::impl::DeviceGuardImplRegistrar registrar(c10::kPrivateUse1, new simulated::Guard);
  c10::SetAllocator(c10::kPrivateUse1, new simulated::Allocator(/*is_pinned=*/false));
  at::RegisterPrivateUse1HooksInterface(new simulated::Hooks);
  struct sigaction action{};
  action.sa_sigaction = simulated::on_fault;
  action.sa_flags = SA_SIGINFO;
  ::sigaction(SIGSEGV, &action, nullptr);
  simulated_offer_kernels(true);
}
