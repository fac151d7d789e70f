#pragma once

// Note [The schedule]
// A collective needs every rank, in one order. So all ranks hold the same list of steps, each an
// all-gather or a reduction of one unit, and each rank posts every step, whether it needs that one
// or not. A pass starts with the steps of the last pass of its kind. While a rank follows them, it
// needs no agreement.
//
// A rank that needs something else first posts the rest of the list, and then asks in an agreement.
// The others come to that agreement when they ask too, or when they close the pass, and all append
// what was asked for. A rank that is done keeps serving these requests until every rank is done. A
// first pass has an empty list, and so asks for every unit. A rank that fails posts the rest too,
// with its real shards and with zeros for gradients, and spends the agreement on its error.
//
// An agreement of the program's own, in the middle of a pass, is a step as well. "The rest" ends
// there.
//
// CPU ranks of one host share their weights and stage their gradients, so their list stays empty.

#include "engine/parameter/registry.h"
#include "engine/route/bucket_gather.h"
#include "engine/route/bucket_reducer.h"
#include "engine/route/known_schedules.h"

#include <optional>
#include <string>
#include <vector>

namespace shardine::detail {

/// Posts the collectives of a pass in an order that all ranks share.
class Schedule {
 public:
  Schedule(Communicator& communicator, const Registry& registry, BucketGather& gather,
           BucketReducer& reducer);
  Schedule(const Schedule&) = delete;
  Schedule& operator=(const Schedule&) = delete;
  ~Schedule();

  /// Right after an opening agreement, with the same key on all ranks. Without it a pass asks for
  /// everything, and is not remembered.
  void begin(uint64_t key);
  /// On all ranks: parameters are about to be placed anew.
  void forget_all();
  /// Whether this pass has begun with known steps, and no rank has left them.
  [[nodiscard]] bool is_followed() const { return state_ == State::kFollowing; }

  /// Posts steps up to those that all-gather `needed`. Returns false if they are not in the list.
  bool post_as_planned(const Site& site, const ParameterList& needed);
  /// Posts the next steps for as long as they are in demand, or offered.
  void post_what_is_ready(const Site& site);
  /// Collective, unless there is nothing to ask for or to reduce.
  void ask_for(const Site& site, const ParameterList& needed, const ParameterList& next);
  /// The closing agreement. Returns each rank's `message`, or one if they are the same.
  std::vector<std::string> close(const Site& site, const std::string& message);

  /// For a rank that has failed, before it says so.
  void post_the_rest(const Site& site);
  void abandon();

 private:
  enum class State : uint8_t { kAsking, kLearning, kFollowing, kLeft };
  struct Request;
  struct Closing;

  /// An error that all ranks share has ended the list, wherever they were.
  void stop_if_failed();
  void truncate();
  void post_next(const Site& site);
  void before_agreement(const Site& site);
  std::vector<Request> serve(const Site& site, Request own);
  void append(const Site& site, const std::vector<Request>& requests);
  [[nodiscard]] Closing closing(const std::string& message) const;
  /// Throws if one rank has used an all-gather that another could not serve. Returns, for each
  /// step, whether any rank has.
  std::vector<bool> compare(const Site& site, const std::vector<Closing>& closings);

  Communicator& communicator_;
  const Registry& registry_;
  BucketGather& gather_;
  BucketReducer& reducer_;
  KnownSchedules known_;

  State state_ = State::kAsking;
  uint64_t key_ = 0;
  Steps steps_;
  /// One for each step that has been posted.
  std::vector<std::shared_ptr<GatherOutcome>> outcomes_;
  uint64_t shared_errors_ = 0;
  bool has_begun_step_ = false;  ///< one that threw is repeated, and counts once
  bool is_serving_ = false;
};

}  // namespace shardine::detail
