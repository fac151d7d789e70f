#pragma once

#include "comm/neighbours.h"
#include "comm/shared/mapping.h"
#include "comm/shared/ring.h"
#include "comm/transport.h"

#include <c10/util/FunctionRef.h>

#include <deque>
#include <memory>
#include <optional>

namespace shardine::detail {

class Monitor;

/// A rank's staging area holds the gradients of a typical unit, so that it rarely waits for a peer
/// that is a little behind, and still fits a last-level cache.
constexpr int64_t kStagingPerRank = 8 << 20;

/// Ranks on one host. Each ordered pair of ranks has two rings in one block of shared memory: one
/// carries messages, and one is left to the `StagedReducer`.
class SharedTransport final : public Transport {
 public:
  static size_t memory_size(int ranks);

  /// Its ranks are indices into `neighbours->ranks()`.
  SharedTransport(const Descriptor& memory, int rank, int size,
                  std::shared_ptr<Neighbours> neighbours, std::shared_ptr<Monitor> monitor);

  [[nodiscard]] std::string_view name() const override { return "shared memory"; }
  Ticket post(Transfer transfer) override;
  void wait(Ticket ticket, Clock::time_point deadline) override;
  void set_whereabouts(std::string_view text) override;
  [[nodiscard]] std::string whereabouts(int rank) const override;
  void summon(uint64_t agreement) override;

  [[nodiscard]] Ring staging(int from, int to) const;
  void wake(int rank) const;
  /// Whether a rank that failed has called for the agreement with this number.
  [[nodiscard]] bool is_summoned(uint64_t agreement) const;
  /// Calls `work` until it returns no rank. It returns the rank that it needs to hear from.
  void drive(c10::function_ref<std::optional<int>()> work, Clock::time_point deadline) const;

 private:
  struct Desk;
  struct Pending {
    at::Tensor bytes;
    Ticket ticket;
    int64_t done = 0;
  };

  [[nodiscard]] Desk& desk(int rank) const;
  [[nodiscard]] std::byte* pair(int from, int to) const;
  void send_to(int peer);
  void receive_from(int peer);

  Mapping memory_;
  int rank_;
  int size_;
  std::shared_ptr<Neighbours> neighbours_;
  std::shared_ptr<Monitor> monitor_;
  std::vector<std::deque<Pending>> sends_;
  std::vector<std::deque<Pending>> receives_;
  Ticket tickets_ = 0;
};

}  // namespace shardine::detail
