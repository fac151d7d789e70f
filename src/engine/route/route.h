#pragma once

#include "engine/route/gathered_weights.h"
#include "engine/route/message_reducer.h"
#include "engine/route/shared_weights.h"
#include "engine/route/staged_reducer.h"

#include <optional>
#include <vector>

namespace shardine::detail {

/// Staging sends a rank's gradient to each replica of a shard. With more replicas than this, a
/// reduce-scatter and then an all-reduce move fewer bytes.
constexpr int kMostStagedReplicas = 4;

/// Chooses how weights and gradients travel between the ranks of a group: through shared memory
/// where they can, and else as pairwise messages. Passes see only a `WeightStore` and a `Reducer`.
class Route {
 public:
  Route(Communicator& communicator, const Registry& registry);

  [[nodiscard]] WeightStore& weights() { return shared_; }
  /// The one that the latest `open_backward` has chosen.
  [[nodiscard]] Reducer& reducer() { return *reducer_; }
  [[nodiscard]] const Streams& streams() const { return streams_; }

  /// The agreement that opens a backward, which may reach any of `parameters`.
  template <typename T>
  std::vector<T> open_backward(const Site& site, const ParameterList& parameters,
                               const T& message) {
    return deserialize_each<T>(choose_reducer(site, parameters, serialize(message)));
  }
  /// The agreement that closes any pass. All offered reductions are summed when it returns.
  template <typename T>
  std::vector<T> close(const Site& site, const T& message) {
    return deserialize_each<T>(finish(site, serialize(message)));
  }
  void close(const Site& site) { finish(site, {}); }

  /// Forgets the transfers of a pass that has failed.
  void abandon();
  void end_backward();

 private:
  std::vector<std::string> choose_reducer(const Site& site, const ParameterList& parameters,
                                          std::string message);
  std::vector<std::string> finish(const Site& site, const std::string& message);

  Communicator& communicator_;
  Streams streams_;
  MessageReducer messages_;
  std::optional<StagedReducer> staged_;  ///< if all ranks share memory
  Reducer* reducer_ = &messages_;
  GatheredWeights gathered_;
  SharedWeights shared_;
};

}  // namespace shardine::detail
