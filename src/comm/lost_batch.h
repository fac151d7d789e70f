#pragma once

// Note [Lost batches]
// Say rank 1 fails in its loss, and its loop goes on to the next forward, while rank 0 enters the
// backward. They disagree there, and both raise. By then rank 1 has lost two batches and rank 0
// one, and a loop that catches errors would go on one batch apart. So if rank 0's next collective
// call is the forward that rank 1 has lost, it raises too, and sends nothing. That keeps loops that
// skip a failed batch aligned, and loops that retry it as well.

#include "comm/header.h"

#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

namespace shardine::detail {

/// The forward that this rank must lose, because other ranks have.
class LostBatch {
 public:
  /// After an agreement that succeeded.
  void note_agreement(const Site& site);
  /// After one that did not. Returns the likely cause, if some ranks have left a batch that others
  /// were in the middle of.
  std::optional<std::string> note_failure(std::span<const Header> headers, int rank);
  /// The `gone_on` ranks are in the next batch already, and lose that to an error that they share
  /// with this one. So this rank drops its next call, if that is a forward.
  void lose_next_forward(const std::vector<int>& gone_on);
  /// Before each agreement: the error to raise in its place, if it opens that forward.
  std::optional<std::string> take(const Site& site);

 private:
  struct Forward {
    std::optional<uint64_t> topic;  ///< unset for any forward
    std::string lost_by;
  };

  std::set<uint64_t> forwards_;  ///< the topics of those since the last backward
  bool awaits_backward_ = false;
  std::optional<Forward> lost_;
};

}  // namespace shardine::detail
