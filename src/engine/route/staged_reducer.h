#pragma once

// Note [Staging]
// CPU ranks of one host do the reduce-scatter and the all-reduce among replicas in one step. For
// each gradient a rank writes, into its ring to each other rank, one line that says whether it has
// that gradient, and then that rank's shard of it. Each rank sums whatever has arrived from
// everybody. No agreement is needed, and a rank that waits for room goes on summing, so large units
// cannot deadlock.

#include "comm/communicator.h"
#include "comm/shared/shared_transport.h"
#include "engine/route/reducer.h"

#include <deque>
#include <optional>
#include <vector>

namespace shardine::detail {

/// Reduces through the bounded staging rings of ranks on one host.
class StagedReducer final : public Reducer {
 public:
  StagedReducer(Communicator& communicator, SharedTransport& transport);

  /// Around the agreement that opens a backward: they discard what a failed one left in the rings.
  void before_opening();
  void after_opening() const;

  void offer(Reduction reduction) override;
  /// Called after an offer, it sums while that gradient is still in the cache.
  void poll(const Site& site) override;
  /// Returns once all that this rank sends is staged, and what it has yet to receive fits the
  /// rings.
  void advance(const Site& site) override;
  [[nodiscard]] bool has_summed(size_t offer) const override { return offer < sums_; }
  void finish(const Site& site, c10::function_ref<void()> agree) override;
  void abandon() override;

 private:
  /// How far a stream of reductions has got.
  struct Cursor {
    size_t index = 0;      ///< in `offered_`
    bool started = false;  ///< the line before the shard is done
    int64_t done = 0;
  };

  /// Each returns the rank that it waits for.
  std::optional<int> send(int peer);
  std::optional<int> sum();
  std::optional<int> start_sum(const Reduction& reduction);
  std::optional<int> sum_piece(const Reduction& reduction);
  /// Without a number it does not wait.
  void run(const Site& site, std::optional<int64_t> bytes_left_to_receive);
  void remove_finished();
  [[nodiscard]] int64_t incoming_bytes(const Reduction& reduction) const;

  Communicator& communicator_;
  SharedTransport& transport_;
  int rank_;
  std::vector<int> peers_;
  std::deque<Reduction> offered_;
  std::vector<Cursor> sent_;  ///< by rank
  Cursor summed_;
  size_t sums_ = 0;       ///< in this backward
  int64_t incoming_ = 0;  ///< at most this much is still to come from one peer
  // Of the reduction that is being summed:
  std::vector<int> senders_;
  std::vector<const std::byte*> inputs_;
  SumTarget target_;
};

}  // namespace shardine::detail
