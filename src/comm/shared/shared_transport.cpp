#include "comm/shared/shared_transport.h"

#include "comm/monitor.h"
#include "comm/shared/doorbell.h"
#include "device/activity.h"

#include <array>
#include <thread>

namespace shardine::detail {
namespace {

using namespace std::chrono_literals;

constexpr int64_t kMessagesPerRank = 1 << 20;
// Waking from a futex costs about as much as a typical wait; yielding keeps the spin harmless
// when there are more ranks than cores.
constexpr auto kSpin = 1ms;
constexpr auto kLifeCheck = 50ms;

int64_t ring_capacity(int64_t per_rank, int ranks) {
  return Ring::padded(std::max<int64_t>(per_rank / (ranks - 1), 8192));
}

int64_t pair_footprint(int ranks) {
  return Ring::footprint(ring_capacity(kMessagesPerRank, ranks)) +
         Ring::footprint(ring_capacity(kStagingPerRank, ranks));
}

}  // namespace

/// What a rank shows the others.
struct alignas(Ring::kLine) SharedTransport::Desk {
  Doorbell bell;
  std::atomic<uint64_t> summons;
  alignas(Ring::kLine) std::array<std::atomic<char>, 192> whereabouts;
};

size_t SharedTransport::memory_size(int ranks) {
  return ranks * (sizeof(Desk) + (ranks * pair_footprint(ranks)));
}

SharedTransport::SharedTransport(const Descriptor& memory, int rank, int size,
                                 std::shared_ptr<Neighbours> neighbours,
                                 std::shared_ptr<Monitor> monitor)
    : memory_(memory, memory_size(size), Mapping::Writes::kShared),
      rank_(rank),
      size_(size),
      neighbours_(std::move(neighbours)),
      monitor_(std::move(monitor)),
      sends_(size),
      receives_(size) {}

SharedTransport::Desk& SharedTransport::desk(int rank) const {
  return reinterpret_cast<Desk*>(memory_.data())[rank];
}

std::byte* SharedTransport::pair(int from, int to) const {
  return memory_.data() + (size_ * sizeof(Desk)) + (((from * size_) + to) * pair_footprint(size_));
}

Ring SharedTransport::staging(int from, int to) const {
  return {pair(from, to) + Ring::footprint(ring_capacity(kMessagesPerRank, size_)),
          ring_capacity(kStagingPerRank, size_)};
}

void SharedTransport::wake(int rank) const { desk(rank).bell.ring(); }

Transport::Ticket SharedTransport::post(Transfer transfer) {
  ++tickets_;
  for (Message& message : transfer.receives) {
    receives_[message.peer].push_back({.bytes = std::move(message.bytes), .ticket = tickets_});
  }
  for (Message& message : transfer.sends) {
    sends_[message.peer].push_back({.bytes = std::move(message.bytes), .ticket = tickets_});
    send_to(message.peer);
  }
  return tickets_;
}

void SharedTransport::send_to(int peer) {
  const Ring ring(pair(rank_, peer), ring_capacity(kMessagesPerRank, size_));
  for (auto& queue = sends_[peer]; !queue.empty() && !ring.room().empty();) {
    Pending& message = queue.front();
    const auto room = ring.room();
    const int64_t bytes = std::min(std::ssize(room), message.bytes.numel() - message.done);
    std::memcpy(room.data(), message.bytes.const_data_ptr<uint8_t>() + message.done, bytes);
    ring.commit(bytes);
    wake(peer);
    message.done += bytes;
    if (message.done == message.bytes.numel()) {
      queue.pop_front();
    }
  }
}

void SharedTransport::receive_from(int peer) {
  const Ring ring(pair(peer, rank_), ring_capacity(kMessagesPerRank, size_));
  for (auto& queue = receives_[peer]; !queue.empty() && !ring.content().empty();) {
    Pending& message = queue.front();
    const auto content = ring.content();
    const int64_t bytes = std::min(std::ssize(content), message.bytes.numel() - message.done);
    std::memcpy(message.bytes.mutable_data_ptr<uint8_t>() + message.done, content.data(), bytes);
    ring.consume(bytes);
    wake(peer);
    message.done += bytes;
    if (message.done == message.bytes.numel()) {
      queue.pop_front();
    }
  }
}

void SharedTransport::wait(Ticket ticket, Clock::time_point deadline) {
  const auto owes = [&](const std::deque<Pending>& queue) {
    return !queue.empty() && queue.front().ticket <= ticket;
  };
  drive(
      [&] {
        std::optional<int> awaited;
        for (int peer = size_ - 1; peer >= 0; --peer) {
          send_to(peer);
          receive_from(peer);
          if (owes(sends_[peer]) || owes(receives_[peer])) {
            awaited = peer;
          }
        }
        return awaited;
      },
      deadline);
}

void SharedTransport::drive(c10::function_ref<std::optional<int>()> work,
                            Clock::time_point deadline) const {
  Doorbell& bell = desk(rank_).bell;
  while (true) {
    const uint32_t rings = bell.rings();
    const std::optional<int> awaited = work();
    if (!awaited) {
      return;
    }
    const ActivityScope waiting(Activity::kWait);
    const auto idle_since = Clock::now();
    while (bell.rings() == rings && Clock::now() - idle_since < kSpin) {
      std::this_thread::yield();
    }
    if (bell.rings() != rings) {
      continue;
    }
    // What a rank wrote before it went is still there, so look once more before blaming it.
    if ((monitor_->is_lost() || neighbours_->is_gone(neighbours_->ranks()[*awaited])) &&
        work() == awaited) {
      throw Unreachable(*awaited, Unreachable::Reason::kEnded);
    }
    if (Clock::now() >= deadline) {
      throw Unreachable(*awaited, Unreachable::Reason::kLate);
    }
    bell.sleep(rings, kLifeCheck);
  }
}

void SharedTransport::set_whereabouts(std::string_view text) {
  monitor_->set_whereabouts(text);
  auto& target = desk(rank_).whereabouts;  // unlike a monitor, it outlasts the rank
  const size_t size = std::min(text.size(), target.size() - 1);
  for (size_t i = 0; i <= size; ++i) {
    target[i].store(i < size ? text[i] : '\0', std::memory_order_relaxed);
  }
}

std::string SharedTransport::whereabouts(int rank) const {
  const auto& source = desk(rank).whereabouts;
  const std::string text(source.begin(), source.end());
  return text.substr(0, text.find('\0'));
}

void SharedTransport::summon(uint64_t agreement) {
  desk(rank_).summons.store(agreement);
  for (int peer = 0; peer < size_; ++peer) {
    wake(peer);
  }
}

bool SharedTransport::is_summoned(uint64_t agreement) const {
  for (int peer = 0; peer < size_; ++peer) {
    if (desk(peer).summons.load() >= agreement) {
      return true;
    }
  }
  return false;
}

}  // namespace shardine::detail
