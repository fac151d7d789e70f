#include "comm/hub.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <ranges>

namespace shardine::detail {
namespace {

constexpr size_t kLongestGreeting = 256;

std::optional<Greeting> greeting_in(const std::string& message) {
  try {
    return body_of<Greeting>(message);
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

Hub::Hub(int ranks, std::string token, std::vector<Descriptor> listeners)
    : token_(std::move(token)), listeners_(std::move(listeners)), members_(ranks) {
  reserve_descriptors(ranks + 2);
  std::array<int, 2> ends{};
  checked(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "make a socket");
  socket_of_first_ = Descriptor(ends[0]);
  members_[0].socket = std::make_unique<MessageSocket>(Descriptor(ends[1]));
  thread_ = std::thread([this] {
    try {
      run();
    } catch (const std::exception& error) {
      listeners_.clear();
      tell_all(message_about(
          Subject::kLoss, Loss{.error = error_text("monitor", "rank 0 failed: ", error.what())}));
    }
  });
}

Hub::~Hub() {
  members_[0].socket->shut_down();
  thread_.join();
}

void Hub::run() {
  std::vector<pollfd> sockets;
  while (!members_[0].has_left) {
    wait_for_news(sockets);
    for (int rank = static_cast<int>(members_.size()) - 1; rank >= 0; --rank) {
      if (sockets[rank].revents != 0) {
        hear(rank, members_[rank].socket->exchange());
      }
    }
    admit_callers();
    end_roll_call_if_due();
  }
}

void Hub::wait_for_news(std::vector<pollfd>& sockets) const {
  sockets.clear();
  for (const Member& member : members_) {
    sockets.push_back(member.socket && !member.has_left ? member.socket->interest()
                                                        : pollfd{-1, 0, 0});
  }
  for (const auto& caller : callers_) {
    sockets.push_back(caller->interest());
  }
  for (const Descriptor& listener : listeners_) {
    sockets.push_back({listener.get(), POLLIN, 0});
  }
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(roll_call_ends_ - Clock::now());
  const int limit = askers_.empty() ? -1 : static_cast<int>(std::max<int64_t>(left.count(), 0));
  if (::poll(sockets.data(), sockets.size(), limit) < 0 && errno != EINTR) {
    checked(-1, "watch the other ranks");
  }
}

void Hub::admit_callers() {
  for (const Descriptor& listener : listeners_) {
    while (Descriptor socket = accept_caller(listener)) {
      callers_.push_back(std::make_unique<MessageSocket>(std::move(socket)));
    }
  }
  for (auto caller = callers_.begin(); caller != callers_.end();) {
    const std::vector<std::string> messages = (*caller)->exchange();
    if (messages.empty() && !(*caller)->is_closed() &&
        (*caller)->incomplete_bytes() <= kLongestGreeting) {
      ++caller;
      continue;
    }
    const auto greeting = messages.empty() ? std::nullopt : greeting_in(messages[0]);
    if (greeting && greeting->token == token_ && greeting->rank > 0 &&
        greeting->rank < std::ssize(members_) && !members_[greeting->rank].socket) {
      MessageSocket& socket = *(members_[greeting->rank].socket = std::move(*caller));
      if (loss_) {
        socket.send(message_about(Subject::kLoss, *loss_));
      }
      if (!askers_.empty()) {  // or it would count as silent
        socket.send(message_about(Subject::kRollCall));
      }
      hear(greeting->rank, messages);
    }
    caller = callers_.erase(caller);
  }
  if (!listeners_.empty() &&
      std::ranges::all_of(members_, [](const Member& each) { return each.socket != nullptr; })) {
    listeners_.clear();
    callers_.clear();
  }
}

void Hub::hear(int rank, const std::vector<std::string>& messages) {
  for (const std::string& message : messages) {
    const auto subject = deserialize<Subject>(message);
    if (subject == Subject::kShare) {
      note_share(rank, body_of<std::string>(message));
    } else if (subject == Subject::kRollCall) {
      begin_roll_call();
      askers_.insert(rank);
    } else if (subject == Subject::kPresence) {
      present_[rank] = body_of<Presence>(message);
    } else if (subject == Subject::kDeparture) {
      note_departure(body_of<Departure>(message));
    } else if (subject == Subject::kLoss && !loss_) {
      loss_ = body_of<Loss>(message);
      tell_all(message_about(Subject::kLoss, *loss_));
    }
  }
  if (members_[rank].socket->is_closed() && !members_[rank].has_left) {
    note_departure({.rank = rank});
  }
}

// Only a rank that leaves earlier than all before it is news, so that a job's end takes O(N)
// messages. Rank 0 takes the hub along, which would else look like its death.
void Hub::note_departure(const Departure& departure) {
  members_[departure.rank].has_left = true;
  const uint64_t progress = departure.progress.value_or(0);
  if (!least_progress_ || progress < *least_progress_ || departure.rank == 0) {
    least_progress_ = progress;
    tell_all(message_about(Subject::kDeparture, departure));
  }
}

void Hub::note_share(int rank, std::string value) {
  shares_[rank] = std::move(value);
  if (shares_.size() == members_.size()) {
    const auto values = std::views::values(shares_);
    tell_all(message_about(Subject::kShare, std::vector(values.begin(), values.end())));
    shares_.clear();
  }
}

void Hub::begin_roll_call() {
  if (askers_.empty()) {
    present_.clear();
    roll_call_ends_ = Clock::now() + kRollCallTime;
    tell_all(message_about(Subject::kRollCall));
  }
}

void Hub::end_roll_call_if_due() {
  if (askers_.empty()) {
    return;
  }
  const Straggler straggler = find_straggler();
  if (!straggler.is_silent || Clock::now() >= roll_call_ends_) {
    const MessageSocket::Frame result = message_about(Subject::kStraggler, straggler);
    for (const int rank : std::exchange(askers_, {})) {
      members_[rank].socket->send(result);
    }
  }
}

// A rank that does not answer is the culprit. Next comes one that does not wait itself, and among
// equals the one that is furthest behind.
Straggler Hub::find_straggler() const {
  using Standing = std::tuple<bool, bool, uint64_t>;
  std::map<Standing, std::vector<int>> ranks;
  for (int rank = 0; rank < std::ssize(members_); ++rank) {
    if (const auto answer = present_.find(rank); answer != present_.end()) {
      ranks[{true, answer->second.is_waiting, answer->second.progress}].push_back(rank);
    } else if (!members_[rank].has_left) {
      ranks[{false, false, 0}].push_back(rank);
    }
  }
  if (ranks.empty()) {
    return {};
  }
  const auto& [has_answered, is_waiting, progress] = ranks.begin()->first;
  const std::vector<int>& last = ranks.begin()->second;
  if (is_waiting && ranks.size() == 1) {
    return {};
  }
  return {.rank = last[0],
          .others = static_cast<int>(last.size()) - 1,
          .is_silent = !has_answered,
          .whereabouts = has_answered ? present_.at(last[0]).whereabouts : ""};
}

void Hub::tell_all(const MessageSocket::Frame& message) const {
  for (const Member& member : members_) {
    if (member.socket && !member.has_left) {
      member.socket->send(message);
    }
  }
}

}  // namespace shardine::detail
