#pragma once

// Note [Gathering on request]
// Within a pass, ranks meet whenever one needs something. Each says which wholes it wants and which
// gradients it has ready, and then all post the same transfers. A rank that is through keeps coming
// to these agreements until all are. So graphs may differ between ranks, as they do when a loss
// leaves a unit out on some, and nobody waits for a transfer that another has not posted.
//
// CPU ranks on one host want nothing, since they share their weights, and their gradients need no
// agreement. They meet only at the ends of a pass.

#include "engine/route/gathered_weights.h"
#include "engine/route/message_reducer.h"
#include "engine/route/shared_weights.h"
#include "engine/route/staged_reducer.h"

#include <optional>
#include <string>
#include <vector>

namespace shardine::detail {

/// Staging sends a rank's rows to each replica of them. With more replicas than this, summing in
/// stages moves fewer bytes.
constexpr int kMostStagedReplicas = 4;

/// How weights and gradients travel between ranks. The schedule above it is the same for all ways.
///
/// A pass runs from an agreement to `close`. Within it ranks may fetch different things, but must
/// offer the same reductions in the same order.
class Exchange {
 public:
  Exchange(Communicator& communicator, const Registry& registry);

  /// Collective: gives these shards the memory that they live in from now on.
  void place(const Site& site, const ParameterList& parameters);
  /// Before an agreement: lets the other ranks see what this shard holds now.
  static void publish(const Parameter& parameter) { SharedWeights::publish(parameter); }
  /// Their shards may have been written since they were last fetched.
  void forget_stale(const ParameterList& parameters);
  /// These lose a hold, a pin or `is_kept`. The next fetch frees those that nothing else needs.
  void may_free(const ParameterList& parameters);

  /// The agreement that opens a backward, which may reach any of `parameters`.
  std::vector<std::string> open_backward(const Site& site, std::string_view body,
                                         const ParameterList& parameters);
  void offer(Reduction reduction);
  /// Moves offered reductions along, as far as that takes no waiting.
  void poll(const Site& site);
  /// Returns once the memory of `needed` is there. Meanwhile starts on `next`, moves offered
  /// reductions along, and may free wholes that nothing holds.
  void fetch(const Site& site, const ParameterList& needed, const ParameterList& next);
  /// Keeps these held wholes cut over `shards` ranks, for the backward to gather from.
  void keep_cut(const ParameterList& parameters, int shards) {
    gathered_.keep_cut(parameters, shards);
  }
  /// The agreement that closes a pass. All offered reductions are summed when it returns.
  std::vector<std::string> close(const Site& site, std::string_view body);
  /// Forgets the transfers of a pass that failed.
  void abandon();

  /// Around code that might edit these held wholes.
  void watch(const ParameterList& parameters, Watch how) { gathered_.watch(parameters, how); }
  void inspect(const ParameterList& parameters, Watch how);
  /// Throws for an edit on an accelerator that was seen too late to keep it. See `LateEdits`.
  void check_late_edits(bool may_postpone) { gathered_.late_edits().check(may_postpone); }
  /// The wholes that this rank has edited.
  ParameterList edited();
  /// An edit has gone into this shard.
  static void note_written(const Parameter& parameter);
  /// Wholes follow their shards again, and those that nothing needs are freed.
  void end_pass(bool was_backward);

 private:
  struct Request;
  std::vector<Request> serve(const Site& site, Request own);
  [[nodiscard]] bool can_share(const Parameter& parameter) const;
  [[nodiscard]] static bool can_stage(const Parameter& parameter);

  Communicator& communicator_;
  Streams streams_;
  SharedWeights shared_;
  GatheredWeights gathered_;
  MessageReducer messages_;
  std::optional<StagedReducer> staged_;  ///< if all ranks share memory
  bool is_staging_ = false;              ///< in this backward
};

}  // namespace shardine::detail
