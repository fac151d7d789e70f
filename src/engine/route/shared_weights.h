#pragma once

// Note [Shared weights]
// Each weight exists once among the CPU ranks of a host that share a replica, so an all-gather
// moves nothing. A rank's shard is its own part of a shared mapping, so every shared byte has one
// writer. The unsharded parameters are a second, private mapping of the same memory: it follows the
// owners' writes, and a forward that edits a weight changes only its own copy of the page. Owners
// write outside passes and all ranks read inside them, so the agreements are all the ordering that
// is needed.
//
// Under mixed precision the shared copy is the cast one. Shards are then private, and their owners
// cast them into it before each opening agreement.

#include "engine/route/weight_store.h"

#include <memory>
#include <vector>

namespace shardine::detail {

class SharedWeights final : public WeightStore {
 public:
  /// `others` stores the parameters that cannot be shared.
  SharedWeights(Communicator& communicator, WeightStore& others)
      : communicator_(communicator), others_(others) {}

  void place(const Site& site, const ParameterList& parameters) override;
  void publish(const Parameter& parameter) override;
  void all_gather(const Site& site, const ParameterList& needed,
                  const ParameterList& next) override;
  uint64_t check_retained(const Site& site, const ParameterList& parameters) override {
    return others_.check_retained(site, parameters);
  }
  void may_free(const ParameterList& parameters) override { others_.may_free(parameters); }
  void keep_partly_sharded(const ParameterList& parameters, int shards) override {
    others_.keep_partly_sharded(parameters, shards);
  }
  void expect_writes(const ParameterList& parameters) override;
  ParameterList written() override;
  void end_pass() noexcept override;

 private:
  struct Arena;
  struct Entry;

  /// Null if the parameter is not in this store.
  [[nodiscard]] const Entry* entry_of(const Parameter& parameter) const;
  [[nodiscard]] bool can_share(const Parameter& parameter) const;
  /// Collective. All have the same mesh. Places none, on all ranks, if any cannot map the memory.
  bool place_in_one_arena(const Site& site, const ParameterList& parameters);
  /// Collective. Null if any rank cannot map it.
  std::shared_ptr<Arena> make_arena(const Site& site, const Subgroup& ranks, int64_t size);
  /// The private copies of pages that a pass has written no longer follow the shards.
  void discard_edited_pages();

  Communicator& communicator_;
  WeightStore& others_;
  std::vector<std::shared_ptr<Arena>> used_;  ///< in this pass
  bool has_stale_pages_ = false;
};

}  // namespace shardine::detail
