#pragma once

// Note [All-gathers on request]
// Within a pass, ranks agree whenever one needs something. Each says which parameters it wants
// all-gathered and which gradients it has ready, and then all post the same transfers. A rank that
// has finished the pass keeps serving these requests until every rank has finished. So graphs may
// differ between ranks, as they do when a loss leaves a unit out on some, and no rank waits for a
// transfer that another has not posted.
//
// CPU ranks on one host request nothing, since they share their weights, and their gradients need
// no agreement. They agree only at the ends of a pass.

#include "engine/route/message_reducer.h"
#include "engine/route/pairwise_gather.h"
#include "engine/route/weight_store.h"

#include <string>
#include <vector>

namespace shardine::detail {

/// Unsharded parameters that are all-gathered when they are needed, and freed after use: those that
/// come from other hosts, are on an accelerator, or are a cast of a shard that this rank has alone.
///
/// Every method but `place` passes over the parameters of other stores.
class GatheredWeights final : public WeightStore {
 public:
  /// The reductions of `reducer` move along at this store's agreements.
  GatheredWeights(Communicator& communicator, const Registry& registry, Streams& streams,
                  MessageReducer& reducer)
      : communicator_(communicator),
        streams_(streams),
        reducer_(reducer),
        gather_(communicator, registry, streams) {}

  void place(const Site& site, const ParameterList& parameters) override;
  void publish(const Parameter& /*parameter*/) override {}
  void all_gather(const Site& site, const ParameterList& needed,
                  const ParameterList& next) override;
  void may_free(const ParameterList& parameters) override;
  void keep_partly_sharded(const ParameterList& parameters, int shards) override;
  void end_pass() noexcept override { free_all_but({}, {}); }

  /// The closing agreement of a pass. Returns each rank's `message`.
  std::vector<std::string> serve_until_all_are_done(const Site& site, const std::string& message);
  /// Returns once nothing reads the shards any more.
  void finish(const Site& site) { gather_.finish(site); }
  void abandon();
  /// Undoes `keep_partly_sharded`.
  void drop_partial_shards();

 private:
  struct Request;

  [[nodiscard]] GatheredEntry* entry_of(const Parameter& parameter) const {
    return parameter.storage().entry_in<GatheredEntry>(*this);
  }
  void may_free(const std::shared_ptr<Parameter>& parameter);
  void free_all_but(const ParameterList& needed, const ParameterList& next);
  /// Allocates those that are neither there nor on their way.
  std::vector<GatherRequest> requests_for(const ParameterList& parameters);
  std::vector<Request> serve(const Site& site, Request own);

  Communicator& communicator_;
  Streams& streams_;
  MessageReducer& reducer_;
  PairwiseGather gather_;
  uint64_t all_gathers_ = 0;
  /// An all-gather looks at these alone, so that its cost does not grow with the units that stay
  /// unsharded.
  std::vector<std::weak_ptr<Parameter>> may_be_free_;
  std::vector<std::weak_ptr<Parameter>> partly_sharded_;
};

}  // namespace shardine::detail
