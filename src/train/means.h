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

 private:
  std::map<std::string, std::pair<double, double>> sums_;
};

}  // namespace shardine::detail
