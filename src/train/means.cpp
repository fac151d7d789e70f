#include "train/means.h"

#include "comm/collectives.h"

namespace shardine::detail {

std::vector<double> summed(const Group& group, const char* topic,
                           const std::vector<double>& numbers) {
  const Site site{"fit", c10::str(topic, " (", numbers.size(), ")")};
  return fold_over(group.communicator(), site, numbers, std::plus());
}

void Means::add(const std::string& name, double sum, double count) {
  if (count != 0) {
    sums_[name].first += sum;
    sums_[name].second += count;
  }
}

Metrics Means::take(const Group& group, const std::string& prefix) {
  std::string body;
  for (const auto& [name, sums] : std::exchange(sums_, {})) {
    body += join_parts({name, pack<double>({sums.first, sums.second})});
  }
  Means all;
  for (const std::string& theirs :
       group.communicator().meet({"fit", "the means of metrics"}, body)) {
    const std::vector<std::string> parts = split_parts(theirs);
    for (size_t i = 0; i < parts.size(); i += 2) {
      const std::vector<double> sums = unpack<double>(parts[i + 1]);
      all.add(parts[i], sums[0], sums[1]);
    }
  }
  Metrics metrics;
  for (const auto& [name, sums] : all.sums_) {
    metrics[prefix + name] = sums.first / sums.second;
  }
  return metrics;
}

}  // namespace shardine::detail
