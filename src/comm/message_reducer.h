#pragma once

#include "comm/communicator.h"
#include "comm/reduction.h"

#include <deque>
#include <string>
#include <vector>

namespace shardine::detail {

/// Reduces by sending each owner its rows. On Gloo that is over twice as fast as its own
/// reduce-scatter, and it fixes the order of the sum.
///
/// Reductions start at meetings, once every rank has offered them, and are summed at the next.
class MessageReducer {
 public:
  explicit MessageReducer(Communicator& communicator) : communicator_(communicator) {}

  void offer(Reduction reduction) { offered_.push_back(std::move(reduction)); }
  /// For a meeting: one byte per reduction that waits, saying whether this rank has a gradient.
  [[nodiscard]] std::string announcement() const;
  /// After a meeting: sums what was under way, then starts what all ranks have announced.
  void advance(const Site& site, const std::vector<std::string_view>& announcements);
  /// Waits for what is under way and sums it.
  void finish(const Site& site);
  void abandon();

 private:
  struct Started {
    Reduction reduction;
    std::vector<at::Tensor> received;  ///< by rank
  };
  void start(Reduction reduction, const std::vector<bool>& used, Transfer& transfer);
  void sum(const Started& started) const;

  Communicator& communicator_;
  std::deque<Reduction> offered_;
  std::vector<Started> started_;
  Transport::Ticket ticket_ = 0;
};

}  // namespace shardine::detail
