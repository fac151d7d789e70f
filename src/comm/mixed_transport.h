#pragma once

#include "comm/transport.h"

#include <memory>
#include <vector>

namespace shardine::detail {

/// Ranks on several hosts: one transport among those of this host, and another to the rest.
class MixedTransport final : public Transport {
 public:
  /// `near` numbers its ranks by their index in `members`, which is sorted.
  MixedTransport(std::unique_ptr<Transport> near, std::vector<int> members,
                 std::unique_ptr<Transport> far)
      : near_(std::move(near)), members_(std::move(members)), far_(std::move(far)) {}

  [[nodiscard]] std::string_view name() const override { return "shared memory and gloo"; }
  Ticket post(Transfer transfer) override;
  void wait(Ticket ticket, Clock::time_point deadline) override;
  void close() override { far_->close(); }
  void set_whereabouts(std::string_view text) override { near_->set_whereabouts(text); }
  [[nodiscard]] std::string whereabouts(int rank) const override;

 private:
  /// Negative for a rank on another host.
  [[nodiscard]] int index_of(int rank) const;

  std::unique_ptr<Transport> near_;
  std::vector<int> members_;
  std::unique_ptr<Transport> far_;
};

}  // namespace shardine::detail
