#pragma once

#include "comm/hub_protocol.h"

#include <list>
#include <map>
#include <set>
#include <thread>

namespace shardine::detail {

/// A thread on rank 0 that every monitor of the group is connected to. See Note [Monitors].
class Hub {
 public:
  /// It listens until all ranks have come, and admits only callers that bring the `token`.
  Hub(int ranks, std::string token, std::vector<Descriptor> listeners);
  Hub(const Hub&) = delete;
  Hub& operator=(const Hub&) = delete;
  /// First passes on what rank 0 has sent.
  ~Hub();

  /// The socket for rank 0's own monitor.
  Descriptor take_socket() { return std::move(socket_of_first_); }

 private:
  struct Member {
    std::unique_ptr<MessageSocket> socket = nullptr;  ///< null until it has come
    bool has_left = false;
  };

  void run();
  void wait_for_news(std::vector<pollfd>& sockets) const;
  void admit_callers();
  void hear(int rank, const std::vector<std::string>& messages);
  void note_departure(const Departure& departure);
  void note_share(int rank, std::string value);
  void begin_roll_call();
  void end_roll_call_if_due();
  [[nodiscard]] Straggler find_straggler() const;
  void tell_all(const MessageSocket::Frame& message) const;

  std::string token_;
  std::vector<Descriptor> listeners_;
  Descriptor socket_of_first_;
  std::list<std::unique_ptr<MessageSocket>> callers_;  ///< that have not shown the token yet
  std::vector<Member> members_;
  std::map<int, std::string> shares_;
  std::optional<uint64_t> least_progress_;  ///< of the ranks that have left
  std::optional<Loss> loss_;

  std::set<int> askers_;  ///< not empty during a roll call
  std::map<int, Presence> present_;
  Clock::time_point roll_call_ends_;

  std::thread thread_;
};

}  // namespace shardine::detail
