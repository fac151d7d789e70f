#pragma once

#include "device/streams.h"
#include "engine/route/bucket.h"

#include <deque>
#include <memory>
#include <vector>

namespace shardine::detail {

struct Arrival;

/// The entry of a parameter whose unsharded form is an all-gathered copy.
struct GatheredEntry final : StoreEntry {
  enum class Demand : uint8_t { kNone, kNext, kNow };

  void forget_copy() override {
    StoreEntry::forget_copy();
    arrival.reset();
    partial.reset();
  }
  /// Whether there is no copy, and none on its way.
  [[nodiscard]] bool is_missing() const { return !is_current_copy && !arrival; }

  /// The all-gather that will make the copy.
  std::shared_ptr<Arrival> arrival;
  /// An all-gather that is posted keeps only what is in demand. The rest is for other ranks.
  Demand demand = Demand::kNone;
  /// The one that has last used the copy's memory.
  ProgramStream stream;
  /// The shard's version when it was all-gathered.
  int64_t version = 0;
  /// After a forward: this rank's part of the full tensor, sharded over `partial_shards` ranks.
  at::Tensor partial;
  int partial_shards = 0;

  // For `GatheredWeights`, which numbers its all-gathers.
  uint64_t needed_in = 0;
  bool may_be_free = false;
};

/// Null unless the parameter has such an entry, and is not its own shard.
GatheredEntry* gathered_entry_of(const Parameter& parameter);
/// The size of the shard group in which it is to be all-gathered now.
int shards_to_gather(const Parameter& parameter);

/// What became of one all-gather on this rank.
struct GatherOutcome {
  bool is_used = false;
  /// The title of a parameter whose shard this rank could not send.
  std::string lacking = {};
};

/// All-gathers buckets, and copies their parameters out when they are needed.
class BucketGather {
 public:
  BucketGather(Communicator& communicator, Streams& streams)
      : communicator_(communicator), streams_(streams) {}
  BucketGather(const BucketGather&) = delete;
  BucketGather& operator=(const BucketGather&) = delete;
  ~BucketGather();

  /// For parameters of one unit, among shard groups of this size.
  std::vector<Bucket> buckets_for(const Site& site, const ParameterList& parameters, int shards);
  /// Whether this rank has a demand for any of them.
  [[nodiscard]] static bool wants(const std::vector<Bucket>& buckets);

  /// If it throws, it has posted none of them, or the group is broken.
  void post(const Site& site, const std::vector<Bucket>& buckets,
            const std::shared_ptr<GatherOutcome>& outcome);
  /// Posts the second stages of what is in flight. See `Work::relay`.
  void relay(const Site& site);
  /// Returns once the program's stream may read this one's copy, if it has one on its way.
  void receive(const Site& site, GatheredEntry& entry);

  /// Returns once only retained copies are on their way, and nothing reads the shards but for Note
  /// [Uploads].
  void finish(const Site& site);
  /// Frees the buckets on an accelerator that nothing waits for any more.
  void drop_unwanted();
  /// The same as `finish` after a failure, without waiting for other ranks.
  void abandon();

 private:
  static std::shared_ptr<Arrival> allocate(const Bucket& bucket);
  static void copy_in(Arrival& arrival);
  void start(const Site& site, Arrival& arrival) const;
  void complete(const Site& site, Arrival& arrival) const;
  void await_on_stream(Arrival& arrival) const;
  void copy_out(const Site& site, const std::shared_ptr<Arrival>& arrival);
  /// Frees the buckets of all but the latest all-gather, where it can.
  void make_room(const Site& site);

  Communicator& communicator_;
  Streams& streams_;
  std::deque<std::shared_ptr<Arrival>> in_flight_;
  Mark copied_in_;
  Mark uploaded_;
  bool hides_writes_ = false;  ///< of a shard in that upload; see Note [Uploads]
};

}  // namespace shardine::detail
