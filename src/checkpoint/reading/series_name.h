#pragma once

// Note [Series]
// A run's checkpoints are those whose names differ only in the number that counts its progress,
// such as step-100 and step-200. In a name with several numbers the words before them tell which
// one that is: "epoch-2-fold-0" follows "epoch-1-fold-0", and "epoch-2-fold-1" is another run's.

#include "checkpoint/store/paths.h"

namespace shardine::detail {

struct SeriesName {
  std::string before;
  std::string after;

  /// None if the name has no number that counts, or leaves in doubt which does.
  static std::optional<SeriesName> of(const std::string& name);
  /// The number of a name of this series, as a key to sort by.
  [[nodiscard]] std::optional<long double> number_of(const std::string& name) const;
};

/// Throws `std::invalid_argument` unless that many of this path's series can be kept.
void check_keep(const Path& path, int64_t keep);

}  // namespace shardine::detail
