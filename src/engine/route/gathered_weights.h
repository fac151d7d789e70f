#pragma once

#include "comm/communicator.h"
#include "device/streams.h"
#include "engine/edits/edits.h"
#include "engine/parameter/registry.h"

#include <span>
#include <vector>

namespace shardine::detail {

/// A whole that a rank asks for, and from how many ranks beside it.
struct Wish {
  uint64_t id;
  int shards;
  static auto fields(auto& self) { return std::tie(self.id, self.shards); }
};

struct Wishes {
  int asker;
  std::span<const Wish> list;
};

/// Wholes that are put together when they are needed, and freed after use: those that come from
/// other hosts, lie on an accelerator, or are a cast of a shard that this rank has alone.
///
/// Every method passes over other parameters.
class GatheredWeights {
 public:
  GatheredWeights(Communicator& communicator, const Registry& registry, Streams& streams)
      : communicator_(communicator),
        registry_(registry),
        streams_(streams),
        in_flight_(streams),
        late_edits_(streams) {}

  static void place(Parameter& parameter);
  /// The next fetch starts from the shards.
  static void forget(const Parameter& parameter);

  /// Has the next fetch look at it. A fetch passes over what was in use at the last look, so that
  /// its cost does not grow with the units that stay unsharded.
  void may_free(const std::shared_ptr<Parameter>& parameter);
  /// Begins a fetch.
  void free_all_but(const ParameterList& needed, const ParameterList& next);
  /// Allocates those that are neither there nor on their way.
  std::vector<Wish> wish_for(const ParameterList& parameters);
  /// Starts one transfer for wishes that all ranks concerned know.
  void post(const Site& site, const std::vector<Wishes>& wishes);
  void await(const Site& site, const ParameterList& parameters);
  void keep_cut(const ParameterList& parameters, int shards);
  /// Returns once nothing reads the shards any more.
  void finish(const Site& site);
  void abandon();
  void end_pass(bool was_backward);

  void watch(const ParameterList& parameters, Watch how);
  void inspect(const ParameterList& parameters, Watch how);
  LateEdits& late_edits() { return late_edits_; }
  static bool is_edited(const Parameter& parameter);
  ParameterList edited();
  static void note_settled(const Parameter& parameter);

 private:
  /// This rank's part of each whole, as it travels.
  using Parts = std::map<std::pair<uint64_t, int>, at::Tensor>;
  void plan(const Wish& wish, int asker, const at::Tensor& part, Transfer& transfer) const;
  Parts prepare_parts(const std::vector<Wishes>& wishes);
  /// Whether this rank is one of those that `asker` all-gathers from.
  [[nodiscard]] bool serves(const Wish& wish, int asker) const;
  void settle();
  void drop_cuts();

  Communicator& communicator_;
  const Registry& registry_;
  Streams& streams_;
  InFlight in_flight_;
  LateEdits late_edits_;
  Transport::Ticket ticket_ = 0;
  Mark uploaded_;
  uint64_t fetches_ = 0;
  std::vector<std::weak_ptr<Parameter>> to_check_;   ///< see `may_free`
  std::vector<std::weak_ptr<Parameter>> edited_;     ///< all that were seen edited in this pass
  std::vector<std::weak_ptr<Parameter>> resharded_;  ///< those that `keep_cut` has left a part of
};

}  // namespace shardine::detail
