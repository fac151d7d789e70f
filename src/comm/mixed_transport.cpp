#include "comm/mixed_transport.h"

#include <algorithm>

namespace shardine::detail {

int MixedTransport::place_of(int rank) const {
  const auto found = std::ranges::lower_bound(members_, rank);
  return found != members_.end() && *found == rank ? static_cast<int>(found - members_.begin())
                                                   : -1;
}

Transport::Ticket MixedTransport::post(Transfer transfer) {
  Transfer near;
  Transfer far;
  for (const auto messages : {&Transfer::sends, &Transfer::receives}) {
    for (Message& message : transfer.*messages) {
      const int place = place_of(message.peer);
      ((place < 0 ? far : near).*messages)
          .push_back({place < 0 ? message.peer : place, std::move(message.bytes)});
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
    throw Unreachable(members_[problem.peer], problem.what());
  }
  far_->wait(ticket, deadline);
}

std::string MixedTransport::whereabouts(int rank) const {
  return place_of(rank) < 0 ? "" : near_->whereabouts(place_of(rank));
}

}  // namespace shardine::detail
