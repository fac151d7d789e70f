#include "train/means.h"

#include "comm/exchanges.h"
#include "train/raw_bytes.h"

namespace shardine::detail {

std::vector<double> summed(const Group& group, const char* topic,
                           const std::vector<double>& numbers) {
  const Site site{"fit", c10::str(topic, " (", numbers.size(), ")"), {}, Site::Kind::kIndependent};
  return fold_over(group.communicator(), site, numbers, std::plus());
}

void Means::add(const std::string& name, double sum, double count) {
  if (count != 0) {
    sums_[name].first += sum;
    sums_[name].second += count;
  }
}

Means Means::take_all(const Group& group) {
  Means all;
  for (const auto& theirs :
       group.communicator().agree({"fit", "the means of metrics"}, std::exchange(sums_, {}))) {
    for (const auto& [name, sums] : theirs) {
      all.add(name, sums.first, sums.second);
    }
  }
  return all;
}

// A checkpoint holds each byte of this as a number. For each metric: the length of its name in 8
// bytes, the name, the number 16 in 8 bytes, and its sum and its count as doubles.
std::vector<int64_t> Means::pool(const Group& group) {
  std::string bytes;
  for (const Means all = take_all(group); const auto& [name, sums] : all.sums_) {
    bytes += raw_bytes<uint64_t>(name.size()) + name + raw_bytes<uint64_t>(16) +
             raw_bytes(sums.first) + raw_bytes(sums.second);
  }
  std::vector<int64_t> pooled(bytes.begin(), bytes.end());
  restore(group, pooled);
  return pooled;
}

void Means::restore(const Group& group, const std::vector<int64_t>& pooled) {
  const std::string bytes(pooled.begin(), pooled.end());
  for (std::string_view rest = bytes; group.rank() == 0 && !rest.empty();) {
    const std::string name(rest.substr(8, from_raw_bytes<uint64_t>(rest)));
    rest = rest.substr(8 + name.size() + 8);
    add(name, from_raw_bytes<double>(rest), from_raw_bytes<double>(rest.substr(8)));
    rest = rest.substr(16);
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
