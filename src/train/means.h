#pragma once

#include <shardine/group.h>
#include <shardine/train/step.h>

#include <span>

namespace shardine::detail {

/// Collective: each number summed over the ranks, with the same bits on all.
std::vector<double> summed(const Group& group, const char* topic,
                           const std::vector<double>& numbers);

/// Weighted means by name, of this rank until they are taken.
class Means {
 public:
  void add(const std::string& name, double sum, double count);
  /// Collective: the means over all ranks, which need not have the same names. It starts anew.
  Metrics take(const Group& group, const std::string& prefix);

  /// Collective: moves the sums of all ranks to rank 0, and returns them on all, for a checkpoint.
  /// So a run that restores them reports what an unbroken one does.
  std::vector<int64_t> pool(const Group& group);
  void restore(const Group& group, const std::vector<int64_t>& pooled);

 private:
  Means take_all(const Group& group);

  std::map<std::string, std::pair<double, double>> sums_;
};

}  // namespace shardine::detail
