#pragma once

#include "comm/communicator.h"
#include "engine/parameter/parameter.h"

namespace shardine::detail {

/// Where shards are stored, and how they become unsharded parameters.
///
/// Within a pass, ranks may acquire different parameters. A parameter is acquired between `acquire`
/// and `release`, and these nest.
class WeightStore {
 public:
  WeightStore() = default;
  WeightStore(const WeightStore&) = delete;
  WeightStore& operator=(const WeightStore&) = delete;
  virtual ~WeightStore() = default;

  /// Collective: gives these shards the memory that they are stored in from now on.
  virtual void place(const Site& site, const ParameterList& parameters) = 0;
  /// Before an agreement: lets the other ranks see the values that this shard has now.
  virtual void publish(const Parameter& parameter) = 0;
  /// Their shards may have been written, so those that are not acquired must be all-gathered again.
  void invalidate(const ParameterList& parameters, bool keeps_retained = false);
  /// Keeps their copies, which are there or about to be prefetched, until they are next acquired.
  void retain(const ParameterList& parameters, Retention retention);
  /// Before an opening agreement: stops retaining the copies whose shard this rank has changed.
  /// Returns a digest of which are left. They are current if all ranks have the same.
  virtual uint64_t check_retained(const Site& site, const ParameterList& parameters) = 0;

  /// Makes `needed` unsharded and readable. Meanwhile it prefetches `next`, and may free what is
  /// sharded. If it throws, none is acquired.
  void acquire(const Site& site, const ParameterList& needed, const ParameterList& next);
  void release(const ParameterList& parameters);
  /// See `UnshardedParameter::stop_keeping`.
  void stop_keeping(const ParameterList& parameters, Residency residency);
  /// Keeps these acquired parameters sharded over `shards` ranks, for the backward to all-gather
  /// among fewer ranks.
  virtual void keep_partly_sharded(const ParameterList& parameters, int shards) = 0;

  /// A store may see for itself what a pass writes to unsharded parameters. `written` then returns
  /// the edited ones, among those that this pass has acquired or passed to `expect_writes`.
  virtual void expect_writes(const ParameterList& /*parameters*/) {}
  virtual ParameterList written() { return {}; }

  /// Unsharded parameters follow their shards again, and those that nothing needs are freed.
  virtual void end_pass() noexcept = 0;

  // The parts of `acquire` and `release` that differ between stores.

  /// Returns once each of `needed` has its memory.
  virtual void all_gather(const Site& site, const ParameterList& needed,
                          const ParameterList& next) = 0;
  /// Their residency has fallen, or their copies are stale.
  virtual void may_free(const ParameterList& parameters) = 0;
};

}  // namespace shardine::detail
