#include "comm/communicator.h"

#include "base/text.h"
#include "comm/backends.h"
#include "comm/header.h"
#include "comm/lost_batch.h"
#include "comm/monitor.h"
#include "comm/step_count.h"
#include "comm/thread_guard.h"
#include "device/activity.h"
#include "device/memory.h"

#include <algorithm>
#include <ranges>
#include <tuple>

namespace shardine::detail {
namespace {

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
      backends_(std::make_unique<Backends>(*this)),
      threads_(std::make_unique<ThreadGuard>(has_peers() ? size_ : 1)),
      steps_(std::make_unique<StepCount>()),
      lost_batch_(std::make_unique<LostBatch>()) {
  set_timeout(timeout);
}

Communicator::~Communicator() {
  if (size_ > 1 && ::getpid() != process_) {
    // A forked child has none of the transport's threads, and must not shut the parent's sockets.
    std::ignore = backends_.release();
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

bool Communicator::has_shared_memory() const {
  return std::ranges::any_of(std::views::iota(0, size_),
                             [&](int rank) { return hosts_[rank] != rank; });
}

Transport::Ticket Communicator::post(const Site& site, c10::function_ref<void(Transfer&)> plan) {
  if (!threads_->may_transfer()) {
    // Another thread may be inside the transport, so the next wait closes that.
    monitor_->give_up(lost_transfer_text(site, rank_));
    ++shared_errors_;
    throw Error(lost_transfer_text(site, rank_));
  }
  Transport::Ticket ticket = 0;
  await(site, [&](Clock::time_point /*deadline*/) {
    Transfer transfer;
    plan(transfer);
    add_to(Count::kBytesSent, bytes_in(transfer.sends));
    add_to(Count::kBytesReceived, bytes_in(transfer.receives));
    for (const auto messages : {&Transfer::sends, &Transfer::receives}) {
      std::erase_if(transfer.*messages,
                    [](const Message& message) { return message.bytes.numel() == 0; });
    }
    ticket = transport_->post(std::move(transfer));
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
    backends_->check();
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
  backends_->abort();
}

}  // namespace shardine::detail
