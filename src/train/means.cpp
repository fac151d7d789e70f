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

std::string Means::packed() const {
  std::string bytes;
  for (const auto& [name, sums] : sums_) {
    bytes += join_parts({name, pack<double>({sums.first, sums.second})});
  }
  return bytes;
}

void Means::add_packed(std::string_view bytes) {
  const std::vector<std::string> parts = split_parts(bytes);
  for (size_t i = 0; i < parts.size(); i += 2) {
    const std::vector<double> sums = unpack<double>(parts.at(i + 1));
    add(parts[i], sums.at(0), sums.at(1));
  }
}

Means Means::take_all(const Group& group) {
  Means all;
  for (const std::string& theirs : group.communicator().agree({"fit", "the means of metrics"},
                                                              std::exchange(*this, {}).packed())) {
    all.add_packed(theirs);
  }
  return all;
}

std::vector<int64_t> Means::pool(const Group& group) {
  const std::string bytes = take_all(group).packed();
  std::vector<int64_t> pooled(bytes.begin(), bytes.end());
  restore(group, pooled);
  return pooled;
}

void Means::restore(const Group& group, const std::vector<int64_t>& pooled) {
  if (group.rank() == 0) {
    add_packed(std::string(pooled.begin(), pooled.end()));
  }
}

Metrics Means::take(const Group& group, const std::string& prefix) {
  const Means all = take_all(group);
  Metrics metrics;
  for (const auto& [name, sums] : all.sums_) {
    metrics[prefix + name] = sums.first / sums.second;
  }
  return metrics;
}

}  // namespace shardine::detail
