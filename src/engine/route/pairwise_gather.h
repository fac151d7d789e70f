#pragma once

#include "comm/communicator.h"
#include "device/streams.h"
#include "engine/parameter/registry.h"

#include <map>
#include <span>
#include <vector>

namespace shardine::detail {

/// A rank asks for the all-gather of a parameter, among a shard group of this size.
struct GatherRequest {
  uint64_t id = 0;
  int shards = 0;

  static auto fields(auto& self) { return std::tie(self.id, self.shards); }
};

struct GatherRequests {
  int asker;
  std::span<const GatherRequest> list;
};

/// The entry of a parameter whose unsharded form is an all-gathered copy.
struct GatheredEntry final : StoreEntry {
  void forget_copy() override {
    StoreEntry::forget_copy();
    partial.reset();
  }

  /// While `is_current_copy`, the memory is ready once these two are done.
  Transport::Ticket ticket = 0;
  uint64_t work = 0;
  /// After a forward: this rank's part of the full tensor, sharded over `partial_shards` ranks.
  at::Tensor partial;
  int partial_shards = 0;

  // For `GatheredWeights`, which numbers its all-gathers.
  uint64_t requested_in = 0;
  uint64_t needed_in = 0;
  bool is_present = false;  ///< the memory is filled, or about to be
  bool may_be_free = false;
};

/// All-gathers in which every rank sends its shard straight to each rank that has asked for it.
class PairwiseGather {
 public:
  PairwiseGather(Communicator& communicator, const Registry& registry, Streams& streams)
      : communicator_(communicator), registry_(registry), streams_(streams), in_flight_(streams) {}

  /// Starts one transfer for requests that all the ranks concerned know.
  void post(const Site& site, const std::vector<GatherRequests>& requests);
  /// Returns once the current stream may read this one's memory.
  void wait(const Site& site, GatheredEntry& entry);
  /// Waits until few transfers are left in flight.
  void limit_in_flight();
  /// Returns once nothing reads the shards any more.
  void finish(const Site& site);
  /// The same for the device's work alone.
  void wait_for_device();

 private:
  /// This rank's shard for each request, as it travels.
  using Shards = std::map<std::pair<uint64_t, int>, at::Tensor>;

  [[nodiscard]] bool serves(const GatherRequest& request, int asker) const;
  Shards prepare_shards(const std::vector<GatherRequests>& requests);
  void plan_own(const GatherRequest& request, const at::Tensor& shard, Transfer& transfer) const;

  Communicator& communicator_;
  const Registry& registry_;
  Streams& streams_;
  InFlight in_flight_;
  Transport::Ticket ticket_ = 0;
  Mark uploaded_;
};

}  // namespace shardine::detail
