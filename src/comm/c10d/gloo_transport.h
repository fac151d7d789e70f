#pragma once

#include "comm/neighbours.h"
#include "comm/transport.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

namespace shardine::detail {

/// Messages through c10d's Gloo backend.
///
/// Gloo notices a death only when the socket closes, which a forked child can prevent. So a thread
/// watches the process that this rank waits for, if it is on this host, and aborts the wait.
class GlooTransport final : public Transport {
 public:
  GlooTransport(c10::intrusive_ptr<c10d::Backend> backend, std::shared_ptr<Neighbours> neighbours);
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
  void watch();

  c10::intrusive_ptr<c10d::Backend> backend_;
  std::shared_ptr<Neighbours> neighbours_;
  std::deque<Pending> pending_;
  Ticket tickets_ = 0;

  std::mutex mutex_;
  std::condition_variable stop_requested_;
  bool stopping_ = false;
  const Pending* awaited_ = nullptr;
  int suspicions_ = 0;
  std::thread watcher_;
};

}  // namespace shardine::detail
