#pragma once

#include "engine/route/bucket_gather.h"
#include "engine/route/schedule.h"
#include "engine/route/weight_store.h"

#include <vector>

namespace shardine::detail {

/// Unsharded parameters that are all-gathered when they are needed, and freed after use: those that
/// come from other hosts, are on an accelerator, or are a cast of a shard that this rank has alone.
///
/// Every method but `place` passes over the parameters of other stores.
class GatheredWeights final : public WeightStore {
 public:
  GatheredWeights(Communicator& communicator, Streams& streams, BucketGather& gather,
                  Schedule& schedule)
      : communicator_(communicator), streams_(streams), gather_(gather), schedule_(schedule) {}

  void place(const Site& site, const ParameterList& parameters) override;
  void publish(const Parameter& /*parameter*/) override {}
  uint64_t check_retained(const Site& site, const ParameterList& parameters) override;
  void all_gather(const Site& site, const ParameterList& needed,
                  const ParameterList& next) override;
  void may_free(const ParameterList& parameters) override;
  void keep_partly_sharded(const ParameterList& parameters, int shards) override;
  void end_pass() noexcept override;

  /// Whether its all-gather takes other ranks.
  [[nodiscard]] bool needs_others_for(const Parameter& parameter) const {
    return entry_of(parameter) != nullptr && !parameter.spec().is_replicated();
  }
  /// Frees the copies that nothing has acquired, kept or retained.
  void free_unused() { free_all_but({}, {}); }
  /// Undoes `keep_partly_sharded`.
  void drop_partial_shards();

 private:
  [[nodiscard]] GatheredEntry* entry_of(const Parameter& parameter) const {
    return parameter.storage().entry_in<GatheredEntry>(*this);
  }
  void may_free(const std::shared_ptr<Parameter>& parameter);
  void free_all_but(const ParameterList& needed, const ParameterList& next);
  /// Those that are neither there nor on their way.
  [[nodiscard]] ParameterList missing_of(const ParameterList& parameters) const;
  void demand(const ParameterList& parameters, GatheredEntry::Demand demand);
  /// Casts or uploads those that take no other rank, and removes them from the list.
  void make_own_copies(const Site& site, ParameterList& missing);

  Communicator& communicator_;
  Streams& streams_;
  BucketGather& gather_;
  Schedule& schedule_;
  bool has_entries_ = false;
  uint64_t all_gathers_ = 0;
  /// An all-gather looks at these alone, so that its cost does not grow with the units that stay
  /// unsharded.
  std::vector<std::weak_ptr<Parameter>> may_be_free_;
  std::vector<std::weak_ptr<Parameter>> retained_for_pass_;
  std::vector<std::weak_ptr<Parameter>> partly_sharded_;
};

}  // namespace shardine::detail
