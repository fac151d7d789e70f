#pragma once

// What monitors and their hub tell each other. See Note [Monitors].

#include "base/serialize.h"
#include "comm/monitor.h"
#include "comm/sockets.h"

namespace shardine::detail {

/// A message's first byte. The type of what follows is given beside each.
enum class Subject : uint8_t {
  kGreeting,   ///< `Greeting`, a monitor's first message
  kShare,      ///< a string to the hub, and every rank's string from it
  kRollCall,   ///< nothing: to the hub it asks for one, and from the hub for a `Presence`
  kPresence,   ///< `Presence`
  kStraggler,  ///< `Straggler`, the result of a roll call
  kDeparture,  ///< `Departure`: a goodbye to the hub, and from it the news that a rank has left
  kLoss,       ///< `Loss`, which the hub passes on to all
};

/// How long the hub waits for the answers to a roll call.
constexpr std::chrono::seconds kRollCallTime{2};

struct Greeting {
  std::string token;
  int rank = 0;

  static auto fields(auto& self) { return std::tie(self.token, self.rank); }
};

struct Presence {
  bool is_waiting = false;
  uint64_t progress = 0;
  std::string whereabouts = {};

  static auto fields(auto& self) {
    return std::tie(self.is_waiting, self.progress, self.whereabouts);
  }
};

template <typename... Body>
MessageSocket::Frame message_about(Subject subject, const Body&... body) {
  return MessageSocket::frame((serialize(subject) + ... + serialize(body)));
}

template <typename Body>
Body body_of(std::string_view message) {
  return deserialize<std::pair<Subject, Body>>(message).second;
}

}  // namespace shardine::detail
