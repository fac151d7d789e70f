#include "comm/c10d/gloo_transport.h"

#include "compat/gloo_backend.h"
#include "device/memory.h"

#include <thread>

namespace shardine::detail {
namespace {

constexpr std::chrono::milliseconds kWatchInterval{50};
// A shorter message gains nothing from a second interface.
constexpr int64_t kWorthSplitting = 32 << 10;
// How long a rank that is leaving tries to deliver word of its failure.
constexpr std::chrono::seconds kFarewell{2};

}  // namespace

GlooMessages messages_on(const c10::intrusive_ptr<c10d::Backend>& backend) {
  const auto start_with = [&](auto operation) {
    return [backend, operation](const Message& message, int tag) {
      std::vector<at::Tensor> tensors{message.bytes};
      return ((*backend).*operation)(tensors, message.peer, tag);
    };
  };
  return {.send = start_with(&c10d::Backend::send),
          .receive = start_with(&c10d::Backend::recv),
          .interfaces = gloo_interfaces_of(*backend)};
}

GlooTransport::~GlooTransport() {
  const auto deadline = Clock::now() + kFarewell;
  // A wait that times out while another thread connects would make Gloo abort the process.
  if (collect_started(deadline)) {
    for (const Pending& pending : pending_) {
      complete(pending, deadline);
    }
  }
}

std::deque<GlooTransport::Pending> GlooTransport::start(const GlooMessages& messages,
                                                        const Transfer& transfer, Ticket ticket) {
  std::deque<Pending> started;
  const auto start_parts = [&](const Message& message, const GlooMessages::Start& operation) {
    const int64_t size = message.bytes.numel();
    const int parts = size < kWorthSplitting ? 1 : messages.interfaces;
    for (int part = 0; part < parts; ++part) {
      const int64_t begin = size * part / parts;
      const Range range{.begin = begin, .size = (size * (part + 1) / parts) - begin};
      started.push_back({.work = {}, .peer = message.peer, .ticket = ticket});
      try {
        started.back().work = operation(
            {message.peer, parts == 1 ? message.bytes : part_of(message.bytes, range)}, part);
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
        // The wait reports it; the other ranks still get their messages.
      }
    }
  };
  for (const Message& message : transfer.receives) {
    start_parts(message, messages.receive);
  }
  for (const Message& message : transfer.sends) {
    start_parts(message, messages.send);
  }
  return started;
}

bool GlooTransport::note_peers(const Transfer& transfer) {
  const size_t known = peers_.size();
  for (const auto* messages : {&transfer.sends, &transfer.receives}) {
    for (const Message& message : *messages) {
      peers_.insert(message.peer);
    }
  }
  return peers_.size() > known;
}

Transport::Ticket GlooTransport::post(Transfer transfer) {
  ++tickets_;
  const bool has_new_peer = messages_.is_lazy && note_peers(transfer);
  if (collect_started({}) && !has_new_peer) {
    std::ranges::move(start(messages_, transfer, tickets_), std::back_inserter(pending_));
    return tickets_;
  }
  std::packaged_task<std::deque<Pending>()> task(
      [messages = messages_, transfer = std::move(transfer), ticket = tickets_,
       earlier = starting_.empty() ? std::nullopt : std::optional(starting_.back())] {
        if (earlier) {
          earlier->wait();  // messages match by their order
        }
        return start(messages, transfer, ticket);
      });
  std::shared_future<std::deque<Pending>> started = task.get_future();
  std::thread(std::move(task)).detach();
  starting_.push_back(std::move(started));
  return tickets_;
}

bool GlooTransport::collect_started(Clock::time_point deadline) {
  while (!starting_.empty()) {
    const auto limit = std::min(deadline, Clock::now() + kWatchInterval);
    if (starting_.front().wait_until(limit) == std::future_status::ready) {
      std::ranges::copy(starting_.front().get(), std::back_inserter(pending_));
      starting_.pop_front();
    } else if (limit == deadline || monitor_->is_lost()) {
      return false;
    }
  }
  return true;
}

void GlooTransport::wait(Ticket ticket, Clock::time_point deadline) {
  const auto unreachable = [&](int peer) {
    return Unreachable(peer, Clock::now() >= deadline ? Unreachable::Reason::kLate
                                                      : Unreachable::Reason::kDisconnected);
  };
  if (!collect_started(deadline)) {
    throw unreachable(Unreachable::kUnknown);
  }
  for (; !pending_.empty() && pending_.front().ticket <= ticket; pending_.pop_front()) {
    if (!complete(pending_.front(), deadline)) {
      throw unreachable(pending_.front().peer);
    }
  }
}

bool GlooTransport::complete(const Pending& pending, Clock::time_point deadline) {
  if (!pending.work) {
    return false;
  }
  const auto watch = monitor_->on_loss([work = pending.work] { work->abort(); });
  try {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    return pending.work->wait(std::max(left, std::chrono::milliseconds(1)));
  } catch (const std::exception&) {
    return false;
  }
}

void GlooTransport::close() {
  pending_.clear();
  starting_.clear();
  messages_ = {};
}

}  // namespace shardine::detail
