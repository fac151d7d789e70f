#pragma once

#include "comm/monitor.h"
#include "comm/transport.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <deque>
#include <functional>
#include <memory>

namespace shardine::detail {

/// How to start Gloo's send and receive: on a backend of Shardine's own, or on one of the program's
/// process groups. A peer is a rank of Shardine's group.
struct GlooMessages {
  using Start = std::function<c10::intrusive_ptr<c10d::Work>(const Message&, int tag)>;
  Start send;
  Start receive;
};

GlooMessages messages_on(const c10::intrusive_ptr<c10d::Backend>& backend);

/// Messages through Gloo.
class GlooTransport final : public Transport {
 public:
  GlooTransport(GlooMessages messages, std::shared_ptr<Monitor> monitor)
      : messages_(std::move(messages)), monitor_(std::move(monitor)) {}
  ~GlooTransport() override;

  [[nodiscard]] std::string_view name() const override { return "gloo"; }
  Ticket post(Transfer transfer) override;
  void wait(Ticket ticket, Clock::time_point deadline) override;
  void close() override;

 private:
  struct Pending {
    c10::intrusive_ptr<c10d::Work> work;  ///< null if the connection was already lost
    int peer = 0;
    Ticket ticket = 0;
  };

  bool complete(const Pending& pending, Clock::time_point deadline);

  GlooMessages messages_;
  std::shared_ptr<Monitor> monitor_;
  std::deque<Pending> pending_;
  Ticket tickets_ = 0;
};

}  // namespace shardine::detail
