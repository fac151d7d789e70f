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

ProgramStream stream_of(at::Device device) {
  return device.is_cpu() ? ProgramStream() : current_stream(device);
}

void share_memory_of(const ProgramStream& owner, at::TensorList memory) {
  if (const ProgramStream current = owner ? stream_of(owner->device()) : owner;
      current && current != owner) {
    for (const at::Tensor& tensor : memory) {
      if (tensor.defined() && tensor.has_storage() && tensor.device() == current->device()) {
        record_stream(tensor.storage().data_ptr(), *current);
      }
    }
  }
}

void take_over(ProgramStream& last, at::TensorList memory, const Caller& caller) {
  if (!last || current_stream(last->device()) == *last) {
    return;
  }
  c10::Event used(last->device_type());
  used.record(*last);
  wait_as(caller, [&] { used.block(current_stream(last->device())); });
  share_memory_of(last, memory);
  last = current_stream(last->device());
}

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

ProgramStream Streams::of_program() const {
  return own_.empty() ? ProgramStream() : stream(Role::kCompute);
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

void InFlight::add(Mark end, std::vector<at::Tensor> memory) {
  if (end) {
    entries_.push_back({std::move(end), streams_.of_program(), std::move(memory)});
  }
}

void InFlight::finish(const Caller& caller) {
  for (const Entry& entry : entries_) {
    streams_.wait(Role::kCompute, entry.end, caller);
    share_memory_of(entry.owner, entry.memory);
  }
  entries_.clear();
}

}  // namespace shardine::detail
