#pragma once

// Note [Reducing by messages]
// A gradient is reduce-scattered in its shard group: each rank sends every other that rank's shard,
// and sums what it receives. On Gloo that is over twice as fast as its own reduce-scatter, it needs
// no operation from the transport, and it fixes the order of the sum. Where a model has replicas,
// the shard is then all-reduced in its replica group, so little crosses between replicas. For a
// large shard each replica sums one piece, and the pieces are all-gathered.
//
// A reduction starts at an agreement, once every rank has offered it, and takes one stage at each
// agreement after that.

#include "comm/communicator.h"
#include "device/streams.h"
#include "engine/route/reducer.h"

#include <deque>
#include <span>
#include <vector>

namespace shardine::detail {

class MessageReducer final : public Reducer {
 public:
  /// For each reduction that waits to start, whether this rank has a gradient.
  using Announcement = std::vector<bool>;

  MessageReducer(Communicator& communicator, Streams& streams)
      : communicator_(communicator), streams_(streams), in_flight_(streams) {}

  void offer(Reduction reduction) override { offered_.push_back(std::move(reduction)); }
  /// What this rank tells the others at an agreement.
  [[nodiscard]] Announcement announcement() const;
  /// Advances what was under way, and starts what all ranks have announced.
  void after_agreement(const Site& site, const std::vector<Announcement>& announcements);
  void finish(const Site& site, c10::function_ref<void()> agree) override;
  void abandon() override;

 private:
  enum class Stage : uint8_t {
    kReduceScatter,  ///< in the shard group
    kAllReduce,      ///< in the replica group: each rank sums the shard, or its piece of it
    kAllGather,      ///< of those pieces
    kDone,
  };
  /// Tensors are 1-D bytes, of the reduction's dtype.
  struct Job {
    Reduction reduction;
    std::vector<bool> used;  ///< by rank
    Stage stage = Stage::kReduceScatter;
    Reduction::Target target = {};        ///< on the reduction's device
    Reduction::Target home = {};          ///< set if the real target is offloaded
    at::Tensor shard = {};                ///< summed over the shard group, and later over all ranks
    std::vector<at::Tensor> inputs = {};  ///< of this stage's sum, by index in its subgroup
  };

  void start(Reduction reduction, std::vector<bool> used);
  /// Sums what the jobs before `first_new` have received, and posts the next stage of all.
  void step(const Site& site, size_t first_new);
  void plan(Job& job, Transfer& transfer) const;
  void plan_sum(Job& job, Transfer& transfer) const;
  void absorb(Job& job) const;
  /// Frees their gradients, sends finished sums to the host, and removes the finished jobs.
  void retire(std::span<Job> absorbed);
  void settle();

  Communicator& communicator_;
  Streams& streams_;
  InFlight in_flight_;
  std::deque<Reduction> offered_;
  std::vector<Job> jobs_;
  Transport::Ticket ticket_ = 0;
  Mark downloaded_;
};

}  // namespace shardine::detail
