#include "comm/c10d/gloo_transport.h"

namespace shardine::detail {
namespace {

constexpr std::chrono::milliseconds kWatchInterval{100};
// What a rank sent before it ended may still be on its way through the kernel.
constexpr int kSuspicionsBeforeAbort = 5;
// How long a rank that is leaving tries to deliver word of its failure.
constexpr std::chrono::seconds kFarewell{2};

}  // namespace

GlooTransport::GlooTransport(c10::intrusive_ptr<c10d::Backend> backend,
                             std::shared_ptr<Neighbours> neighbours)
    : backend_(std::move(backend)),
      neighbours_(std::move(neighbours)),
      watcher_([this] { watch(); }) {}

GlooTransport::~GlooTransport() {
  const auto deadline = Clock::now() + kFarewell;
  for (const Pending& pending : pending_) {
    complete(pending, deadline);
  }
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  stop_requested_.notify_one();
  watcher_.join();
}

Transport::Ticket GlooTransport::post(Transfer transfer) {
  ++tickets_;
  const auto start = [&](const Message& message, auto operation) {
    Pending& pending =
        pending_.emplace_back(Pending{.work = {}, .peer = message.peer, .ticket = tickets_});
    std::vector<at::Tensor> tensors{message.bytes};
    try {
      pending.work = ((*backend_).*operation)(tensors, message.peer, /*tag=*/0);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The wait reports it; the other ranks still get their messages.
    }
  };
  for (const Message& message : transfer.receives) {
    start(message, &c10d::Backend::recv);
  }
  for (const Message& message : transfer.sends) {
    start(message, &c10d::Backend::send);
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
  const auto set_awaited = [&](const Pending* awaited) {
    const std::scoped_lock lock(mutex_);
    awaited_ = awaited;
    suspicions_ = 0;
  };
  set_awaited(&pending);
  bool completed = false;
  try {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    completed = pending.work->wait(std::max(left, std::chrono::milliseconds(1)));
  } catch (const std::exception&) {
    completed = false;
  }
  set_awaited(nullptr);
  return completed;
}

void GlooTransport::watch() {
  std::unique_lock lock(mutex_);
  while (!stop_requested_.wait_for(lock, kWatchInterval, [&] { return stopping_; })) {
    if (awaited_ != nullptr && neighbours_->is_gone(awaited_->peer) &&
        ++suspicions_ >= kSuspicionsBeforeAbort) {
      awaited_->work->abort();
    }
  }
}

void GlooTransport::close() {
  // Closing the connections wakes the ranks on other hosts.
  pending_.clear();
  backend_.reset();
}

}  // namespace shardine::detail
