#pragma once

#include "comm/monitor.h"
#include "comm/transport.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <set>

namespace shardine::detail {

/// How to start Gloo's send and receive: on a backend of Shardine's own, or on one of the program's
/// process groups. A peer is a rank of Shardine's group.
struct GlooMessages {
  using Start = std::function<c10::intrusive_ptr<c10d::Work>(const Message&, int tag)>;
  Start send;
  Start receive;
  /// Gloo sends by the interface `tag % interfaces`, so large messages are split over these tags.
  int interfaces = 1;
  /// Whether the first message to a peer makes the connection, and waits for that peer.
  bool is_lazy = false;
};

GlooMessages messages_on(const c10::intrusive_ptr<c10d::Backend>& backend);

/// Messages through Gloo.
///
/// Nothing can end Gloo's wait for a new connection. So a transfer that needs one is started by a
/// thread of its own, which is left behind if the peer never comes.
class GlooTransport final : public Transport {
 public:
  GlooTransport(GlooMessages messages, std::shared_ptr<Monitor> monitor)
      : messages_(std::move(messages)), monitor_(std::move(monitor)) {}
  ~GlooTransport() override;

  [[nodiscard]] std::string_view name() const override { return "gloo"; }
  Ticket post(Transfer transfer) override;
  void wait(Ticket ticket, Clock::time_point deadline) override;
  void close() override;
  void set_whereabouts(std::string_view text) override { monitor_->set_whereabouts(text); }

 private:
  struct Pending {
    c10::intrusive_ptr<c10d::Work> work;  ///< null if the connection was already lost
    int peer = 0;
    Ticket ticket = 0;
  };

  static std::deque<Pending> start(const GlooMessages& messages, const Transfer& transfer,
                                   Ticket ticket);
  /// Whether the transfer has a peer that none before it had.
  bool note_peers(const Transfer& transfer);
  /// Takes over the transfers that other threads have started. Returns whether that is all of them.
  bool collect_started(Clock::time_point deadline);
  bool complete(const Pending& pending, Clock::time_point deadline);

  GlooMessages messages_;
  std::shared_ptr<Monitor> monitor_;
  std::deque<Pending> pending_;
  std::deque<std::shared_future<std::deque<Pending>>> starting_;
  std::set<int> peers_;
  Ticket tickets_ = 0;
};

}  // namespace shardine::detail
