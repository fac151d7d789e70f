#include "comm/mixed_transport.h"

#include <algorithm>

namespace shardine::detail {

int MixedTransport::index_of(int rank) const {
  const auto found = std::ranges::lower_bound(members_, rank);
  return found != members_.end() && *found == rank ? static_cast<int>(found - members_.begin())
                                                   : -1;
}

Transport::Ticket MixedTransport::post(Transfer transfer) {
  Transfer near;
  Transfer far;
  for (const auto messages : {&Transfer::sends, &Transfer::receives}) {
    for (Message& message : transfer.*messages) {
      const int index = index_of(message.peer);
      ((index < 0 ? far : near).*messages)
          .push_back({index < 0 ? message.peer : index, std::move(message.bytes)});
    }
  }
  far_->post(std::move(far));
  return near_->post(std::move(near));  // both count their transfers, so one ticket serves
}

// Shared memory moves only while its ranks wait, and Gloo moves by itself. In this order no rank
// sleeps in Gloo on a transfer that a neighbour still needs it for.
void MixedTransport::wait(Ticket ticket, Clock::time_point deadline) {
  try {
    near_->wait(ticket, deadline);
  } catch (const Unreachable& problem) {
    throw Unreachable(members_[problem.peer], problem.reason);
  }
  far_->wait(ticket, deadline);
}

std::string MixedTransport::whereabouts(int rank) const {
  return index_of(rank) < 0 ? "" : near_->whereabouts(index_of(rank));
}

}  // namespace shardine::detail
