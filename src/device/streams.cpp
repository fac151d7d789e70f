#include "device/streams.h"

#include "compat/accelerator.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include <atomic>
#include <stdexcept>

namespace shardine::detail {
namespace {

thread_local const Caller* waiting_caller = nullptr;

std::atomic<at::Device>& last_accelerator() {
  static std::atomic<at::Device> device{at::Device(at::kCPU)};
  return device;
}

void wait_as(const Caller& caller, const auto& wait) {
  waiting_caller = &caller;
  const auto reset = c10::make_scope_exit([] { waiting_caller = nullptr; });
  wait();
}

}  // namespace

at::Device resolve_device(at::Device device) {
  if (device.is_cpu()) {
    return at::kCPU;
  }
  const int count = device.is_meta() ? 0 : device_count(device.type());
  if (std::max<int>(device.index(), 0) >= count) {
    throw std::invalid_argument(
        c10::str("[shardine.device] cannot compute on '", device, "': this process has ", count,
                 " such devices. Check the driver, and that the program links torch's library ",
                 "for that device."));
  }
  at::globalContext().lazyInitDevice(device.type());
  return last_accelerator() = device.has_index() ? device : current_device(device.type());
}

at::Device accelerator_in_use() { return last_accelerator(); }

const Caller* current_wait() { return waiting_caller; }

Streams::Scope::Scope(Streams& streams, Role role) : streams_(streams), outer_(streams.compute_) {
  if (!streams.own_.empty()) {
    streams.compute_ = streams.stream(Role::kCompute);
    guard_.reset_stream(streams.stream(role));
  }
}

Streams::Scope::~Scope() { streams_.compute_ = outer_; }

void Streams::use(at::Device device) {
  if (device.is_cpu() || (!own_.empty() && own_[0].device() == device)) {
    return;
  }
  if (!own_.empty()) {
    throw std::invalid_argument(c10::str("[shardine.device] this rank has sharded weights on ",
                                         own_[0].device(), " and on ", device,
                                         ". Give each rank one accelerator."));
  }
  // Transfers go first where the device can, since the other ranks wait for them.
  own_ = {high_priority_stream(device), high_priority_stream(device), high_priority_stream(device)};
}

c10::Stream Streams::stream(Role role) const {
  if (role != Role::kCompute) {
    return own_[static_cast<size_t>(role)];
  }
  return compute_ ? *compute_ : current_stream(own_[0].device());
}

Mark Streams::mark(Role role) const {
  if (own_.empty()) {
    return nullptr;
  }
  auto event = std::make_shared<c10::Event>(own_[0].device_type());
  event->record(stream(role));
  return event;
}

void Streams::wait(Role waiter, const Mark& mark, const Caller& caller) const {
  if (mark) {
    wait_as(caller, [&] { mark->block(stream(waiter)); });
  }
}

void Streams::wait_on_host(const Mark& mark, const Caller& caller) {
  if (mark) {
    wait_as(caller, [&] { mark->synchronize(); });
  }
}

uint64_t InFlight::add(Mark end, std::vector<at::Tensor> memory) {
  if (end) {
    works_.emplace_back(std::move(end), std::move(memory));
    ++added_;
  }
  return added_;
}

void InFlight::finish(uint64_t number) {
  for (; added_ - works_.size() < number; works_.pop_front()) {
    streams_.wait(Role::kCompute, works_.front().first);
  }
}

}  // namespace shardine::detail
