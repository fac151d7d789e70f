#include "comm/communicator.h"

#include "base/environment.h"
#include "base/text.h"
#include "comm/header.h"
#include "comm/lost_batch.h"
#include "comm/monitor.h"
#include "comm/step_count.h"
#include "comm/thread_guard.h"
#include "device/activity.h"
#include "device/memory.h"

#include <algorithm>
#include <tuple>

namespace shardine::detail {
namespace {

/// How tensors on an accelerator travel between ranks.
enum class DeviceRoute : uint8_t { kHost, kProgramsBackend, kPlugin };

const char* name_of(DeviceRoute route) {
  constexpr std::array kNames{"through the host", "with the program's backend",
                              "with Shardine's plugin"};
  return kNames.at(static_cast<size_t>(route));
}

std::string lost_transfer_text(const Site& site, int rank) {
  return error_text(site.operation, "two threads of rank ", rank, " used one group at once, and ",
                    "their messages were mixed. The group cannot be used again; restart the job, ",
                    "and use it from one thread at a time.");
}

int64_t bytes_in(const std::vector<Message>& messages) {
  int64_t bytes = 0;
  for (const Message& message : messages) {
    bytes += message.bytes.numel();
  }
  return bytes;
}

}  // namespace

Communicator::Communicator(int rank, std::vector<int> hosts, std::unique_ptr<Transport> transport,
                           std::shared_ptr<Neighbours> neighbours, std::shared_ptr<Monitor> monitor,
                           std::chrono::milliseconds timeout)
    : rank_(rank),
      size_(static_cast<int>(hosts.size())),
      hosts_(std::move(hosts)),
      neighbours_(std::move(neighbours)),
      monitor_(std::move(monitor)),
      transport_(std::move(transport)),
      threads_(std::make_unique<ThreadGuard>(has_peers() ? size_ : 1)),
      steps_(std::make_unique<StepCount>()),
      lost_batch_(std::make_unique<LostBatch>()) {
  set_timeout(timeout);
}

Communicator::~Communicator() {
  if (size_ > 1 && ::getpid() != process_) {
    // A forked child has none of the transport's threads, and must not shut the parent's sockets.
    std::ignore = device_transport_.release();
    std::ignore = transport_.release();
    std::ignore = std::make_unique<decltype(neighbours_)>(std::move(neighbours_)).release();
    std::ignore = std::make_unique<decltype(monitor_)>(std::move(monitor_)).release();
  }
}

void Communicator::set_timeout(std::chrono::milliseconds timeout) {
  if (timeout.count() <= 0) {
    throw std::invalid_argument(
        error_text("group", "the timeout must be positive, got ", timeout.count(), " ms."));
  }
  // Long enough to mean "never", and short enough to add to a clock.
  timeout_ = std::min<std::chrono::milliseconds>(timeout, std::chrono::years(10));
}

bool Communicator::shares_memory_among(const std::vector<int>& ranks) const {
  return std::ranges::all_of(ranks, [&](int rank) { return hosts_[rank] == hosts_[ranks[0]]; });
}

void Communicator::lend_device_transport(c10::DeviceType type,
                                         std::unique_ptr<DeviceTransport> transport) {
  lent_transports_[type] = std::move(transport);
}

void Communicator::connect_device(const Site& site, at::Device device) {
  if (size_ == 1 || device.is_cpu() || device == connected_device_) {
    return;
  }
  DeviceTransportFactory factory;
  DeviceRoute route = DeviceRoute::kHost;
  prepare(site, [&] {
    if (device_transport_) {
      throw Error(error_text(site.operation, "rank ", rank_, " has used ", connected_device_,
                             " and now ", device,
                             " in one group. Give each rank one accelerator."));
    }
    if (environment("SHARDINE_THROUGH_HOST").value_or("0") == "0") {
      factory = device_transport_factory(device.type());
      route = lent_transports_.contains(device.type()) ? DeviceRoute::kProgramsBackend : route;
      route = factory ? DeviceRoute::kPlugin : route;
    }
  });
  const std::vector<DeviceRoute> routes = agree(site, route);
  for (int rank = 1; rank < size_; ++rank) {
    if (routes[rank] != routes[0]) {
      refuse(error_text(site.operation, "rank 0 would send tensors ", name_of(routes[0]),
                        ", and rank ", rank, " ", name_of(routes[rank]),
                        ". Use the same build, and the same SHARDINE_THROUGH_HOST, on all."));
    }
  }
  if (route == DeviceRoute::kPlugin) {
    device_transport_ = factory(*this, site, device);
  } else {
    device_transport_ = route == DeviceRoute::kHost ? make_host_copy_transport(*transport_)
                                                    : std::move(lent_transports_[device.type()]);
  }
  connected_device_ = device;
  monitor_->note_accelerator();
}

Transport::Ticket Communicator::post(const Site& site, c10::function_ref<void(Transfer&)> plan) {
  if (!threads_->may_transfer()) {
    // Another thread may be inside the transport, so the next wait closes that.
    monitor_->give_up(lost_transfer_text(site, rank_));
    ++shared_errors_;
    throw Error(lost_transfer_text(site, rank_));
  }
  Transport::Ticket ticket = 0;
  await(site, [&](Clock::time_point deadline) {
    Transfer transfer;
    plan(transfer);
    add_to(Count::kBytesSent, bytes_in(transfer.sends));
    add_to(Count::kBytesReceived, bytes_in(transfer.receives));
    Transfer on_device;
    for (const auto messages : {&Transfer::sends, &Transfer::receives}) {
      std::erase_if(transfer.*messages, [&](const Message& message) {
        const bool is_empty = message.bytes.numel() == 0;
        if (!is_empty && !message.bytes.is_cpu()) {
          (on_device.*messages).push_back(message);
        }
        return is_empty || !message.bytes.is_cpu();
      });
    }
    ticket = transport_->post(std::move(transfer));
    if (!on_device.sends.empty() || !on_device.receives.empty()) {
      device_transport_->post(on_device, deadline);
    }
  });
  return ticket;
}

void Communicator::wait(const Site& site, Transport::Ticket ticket) {
  const ActivityScope waiting(Activity::kWait);
  await(site, [&](Clock::time_point deadline) { transport_->wait(ticket, deadline); });
}

void Communicator::await(const Site& site, c10::function_ref<void(Clock::time_point)> wait) {
  if (size_ > 1 && ::getpid() != process_) {
    throw Error(error_text(site.operation, "a forked child of rank ", rank_, " entered ",
                           site.text(), ". Only the rank's own process can use its group; give ",
                           "DataLoader workers a model that is not sharded."));
  }
  const ThreadGuard::Turn turn(*threads_, site);
  if (!broken_ && threads_->has_lost_a_transfer()) {
    break_off(lost_transfer_text(site, rank_));
  }
  if (broken_) {
    throw PeerError(*broken_);
  }
  const Monitor::Wait waiting(*monitor_, site, patience_for(timeout()));
  if (monitor_->is_lost()) {
    give_up(site, {Unreachable::kUnknown, Unreachable::Reason::kEnded});
  }
  try {
    const PlainTensorScope plain;
    if (device_transport_) {
      device_transport_->check();
    }
    wait(Clock::now() + timeout());
  } catch (const Unreachable& problem) {
    give_up(site, problem);
  } catch (const std::exception& error) {
    if (has_peers()) {
      break_off(error_text(site.operation, "rank ", rank_, " failed in ", site.text(), ": ",
                           summary_of(error)));
    }
    throw;
  }
}

void Communicator::give_up(const Site& site, const Unreachable& problem) {
  Loss loss = monitor_->blame(problem);
  if (Straggler& culprit = loss.culprit;
      culprit.rank != Unreachable::kUnknown && culprit.whereabouts.empty()) {
    culprit.whereabouts = transport_->whereabouts(culprit.rank);
  }
  std::string hint;
  if (const std::string earlier = monitor_->earlier_site();
      loss.culprit.whereabouts.empty() && !earlier.empty()) {
    hint = " The last exchange before that was in " + earlier + ".";
  }
  if (loss.reason == Unreachable::Reason::kLate) {
    hint += threads_->hint();
  }
  const std::string cause = loss_text(loss, site, rank_, hint);
  break_off(cause);
  throw PeerError(cause);
}

void Communicator::break_off(const std::string& cause) {
  broken_ = cause;
  monitor_->give_up(cause);
  transport_->close();
  if (device_transport_) {
    device_transport_->close();
  }
}

}  // namespace shardine::detail
