#pragma once

// Note [Reducing by messages]
// Each owner is sent its rows. On Gloo that is over twice as fast as its own reduce-scatter, it
// needs no operation from the transport, and it fixes the order of the sum. Where a model has
// replicas, owners of the same rows then sum among themselves, so little crosses between replicas.
//
// A reduction starts at an agreement, once every rank has offered it, and takes one stage at each
// agreement after that.

#include "comm/communicator.h"
#include "device/streams.h"
#include "engine/route/reduction.h"

#include <deque>
#include <span>
#include <string>
#include <vector>

namespace shardine::detail {

class MessageReducer {
 public:
  MessageReducer(Communicator& communicator, Streams& streams)
      : communicator_(communicator), streams_(streams), in_flight_(streams) {}

  void offer(Reduction reduction) { offered_.push_back(std::move(reduction)); }
  /// For an agreement: one byte per reduction that waits, saying whether this rank has a gradient.
  [[nodiscard]] std::string announcement() const;
  /// After an agreement: moves on what was under way, and starts what all ranks have announced.
  void advance(const Site& site, const std::vector<std::string_view>& announcements);
  /// Takes what is under way through all its stages.
  void finish(const Site& site);
  void abandon();

 private:
  enum class Stage : uint8_t {
    kRows,    ///< rows go to their owner in the same replica
    kPieces,  ///< pieces of its sum go to the replica that sums each
    kTotals,  ///< the summed pieces go to all replicas
    kDone,
  };
  /// Tensors are 1-D bytes, of the reduction's dtype.
  struct Job {
    Reduction reduction;
    std::vector<bool> used;  ///< by rank
    Stage stage = Stage::kRows;
    Reduction::Target target = {};  ///< on the reduction's device
    Reduction::Target home = {};    ///< set if the real target is offloaded
    at::Tensor rows = {};           ///< this replica's term, and later the total
    std::vector<at::Tensor> terms = {};
  };

  void start(Reduction reduction, std::vector<bool> used);
  /// Sums what the jobs before `first_new` have received, and posts the next stage of all.
  void step(const Site& site, size_t first_new);
  void plan(Job& job, Transfer& transfer) const;
  void plan_terms(Job& job, Transfer& transfer) const;
  void absorb(Job& job) const;
  /// Lets go of their gradients, sends finished sums to the host, and drops the finished jobs.
  void retire(std::span<Job> absorbed);
  /// Of this rank's rows, in elements.
  [[nodiscard]] ShardSpec pieces_of(const Job& job) const;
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
