#include "comm/c10d/gloo_transport.h"

#include <thread>

namespace shardine::detail {
namespace {

constexpr std::chrono::milliseconds kWatchInterval{100};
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
  return {.send = start_with(&c10d::Backend::send), .receive = start_with(&c10d::Backend::recv)};
}

GlooTransport::~GlooTransport() {
  const auto deadline = Clock::now() + kFarewell;
  for (const Pending& pending : pending_) {
    complete(pending, deadline);
  }
}

Transport::Ticket GlooTransport::post(Transfer transfer) {
  ++tickets_;
  const auto start = [&](const Message& message, const GlooMessages::Start& operation) {
    Pending& pending =
        pending_.emplace_back(Pending{.work = {}, .peer = message.peer, .ticket = tickets_});
    try {
      pending.work = operation(message, /*tag=*/0);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The wait reports it; the other ranks still get their messages.
    }
  };
  for (const Message& message : transfer.receives) {
    start(message, messages_.receive);
  }
  for (const Message& message : transfer.sends) {
    start(message, messages_.send);
  }
  return tickets_;
}

void GlooTransport::wait(Ticket ticket, Clock::time_point deadline) {
  for (; !pending_.empty() && pending_.front().ticket <= ticket; pending_.pop_front()) {
    if (!complete(pending_.front(), deadline)) {
      const bool late = Clock::now() >= deadline;
      if (!late) {
        // A neighbour that timed out has closed its connections, and is about to say why.
        std::this_thread::sleep_for(kWatchInterval);
      }
      throw Unreachable(pending_.front().peer,
                        late ? Unreachable::Reason::kLate : Unreachable::Reason::kDisconnected);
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
  // Closing the connections wakes the ranks on other hosts.
  pending_.clear();
  messages_ = {};
}

}  // namespace shardine::detail
