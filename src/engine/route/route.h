#pragma once

#include "engine/route/bucket_reducer.h"
#include "engine/route/gathered_weights.h"
#include "engine/route/schedule.h"
#include "engine/route/shared_weights.h"
#include "engine/route/staged_reducer.h"

#include <optional>
#include <vector>

namespace shardine::detail {

/// Staging sends a rank's gradient to each replica of a shard. With more replicas than this, a
/// reduce-scatter and then an all-reduce move fewer bytes.
constexpr int kMostStagedReplicas = 4;

/// Chooses how weights and gradients travel between the ranks of a group: through shared memory
/// where they can, and else in buckets, by collectives.
///
/// Its agreements return each rank's message, or one if they are all the same.
class Route {
 public:
  Route(Communicator& communicator, const Registry& registry);

  [[nodiscard]] WeightStore& weights() { return shared_; }
  /// The one that the latest `open_backward` has chosen.
  [[nodiscard]] Reducer& reducer() { return *reducer_; }
  [[nodiscard]] Schedule& schedule() { return schedule_; }
  [[nodiscard]] Streams& streams() { return streams_; }
  /// Frees the all-gathered copies that nothing needs.
  void free_unused() { gathered_.free_unused(); }
  /// On all ranks: undoes `WeightStore::keep_partly_sharded`.
  void drop_partial_shards() { gathered_.drop_partial_shards(); }
  /// Whether it costs nothing to reduce a unit's gradients at different times.
  [[nodiscard]] bool can_reduce_singly(const ParameterList& parameters) const;

  /// The agreement that opens a backward, which may reach any of `parameters`.
  template <typename T>
  std::vector<T> open_backward(const Site& site, const ParameterList& parameters,
                               const T& message) {
    return deserialize_each<T>(choose_reducer(site, parameters, serialize(message)));
  }
  /// Whether that backward reduces together the gradients of a unit that are offered in a row.
  [[nodiscard]] bool reduces_in_buckets() const { return reducer_ == &buckets_; }
  /// After its agreements: the order in which all ranks will offer gradients.
  void begin_reductions(const ParameterList& order);
  /// The same for those that are offered after the closing agreement.
  void expect_latecomers(const ParameterList& order);
  void await_reductions() { buckets_.settle(); }
  /// Between passes. See `Engine::await_streams`.
  void await_streams() {
    buckets_.settle();
    gather_.drop_unwanted();
  }

  /// The agreement that closes any pass. All offered reductions are summed when it returns.
  template <typename T>
  std::vector<T> close(const Site& site, const T& message) {
    return deserialize_each<T>(finish(site, serialize(message)));
  }
  void close(const Site& site) { finish(site, {}); }

  /// For a rank that has failed: posts the collectives that the others will come to before their
  /// next agreement. If it cannot, the group is broken.
  void serve_after_failure(const Site& site) noexcept;
  /// Forgets the transfers of a pass that has failed.
  void abandon();
  void end_backward();

 private:
  /// Whether this rank could reduce their gradients through shared memory.
  [[nodiscard]] bool can_stage(const ParameterList& parameters) const;
  std::vector<std::string> choose_reducer(const Site& site, const ParameterList& parameters,
                                          std::string message);
  std::vector<std::string> finish(const Site& site, const std::string& message);

  Communicator& communicator_;
  Streams streams_;
  BucketGather gather_;
  BucketReducer buckets_;
  Schedule schedule_;
  std::optional<StagedReducer> staged_;  ///< if all ranks share memory
  Reducer* reducer_ = &buckets_;
  uint64_t backward_key_ = 0;
  GatheredWeights gathered_;
  SharedWeights shared_;
};

}  // namespace shardine::detail
