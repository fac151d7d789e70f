#include "checkpoint/copies.h"

#include "checkpoint/portion.h"
#include "comm/exchanges.h"
#include "sharding/shard_spec.h"

#include <algorithm>

namespace shardine::detail {
namespace {

/// A rank's part in a copy.
struct Holding {
  int owner = 0;
  int holders = 1;
  std::string layout = {};

  static auto fields(auto& self) { return std::tie(self.owner, self.holders, self.layout); }
};
using Holdings = std::map<std::string, Holding>;
/// By key, the first owner of each tensor that has several copies.
using FirstOwners = std::map<std::string, int>;
using Hashes = std::map<std::string, uint64_t>;
using KeyAndOwner = std::pair<std::string, int>;

struct Verdict {
  Hashes of_first_copies = {};
  /// The sharded copies that differ from the first. One rank can tell for its own.
  std::vector<KeyAndOwner> differing = {};

  static auto fields(auto& self) { return std::tie(self.of_first_copies, self.differing); }
};

std::string layout_of(const Shard& shard) {
  return c10::str(full_type(shard).text(), " with ", shard.spec().text());
}

FirstOwners first_owners_of(const std::vector<Holdings>& by_rank) {
  std::map<KeyAndOwner, std::pair<const Holding*, int>> copies;  // with the ranks that have it
  for (const Holdings& holdings : by_rank) {
    for (const auto& [key, holding] : holdings) {
      auto& [first, ranks] = copies.try_emplace({key, holding.owner}, &holding, 0).first->second;
      if (first->layout != holding.layout) {
        throw Fault("the ranks passed different state: ", in_quotes(key), " is ", first->layout,
                    " on rank ", holding.owner, ", and ", holding.layout, " on another");
      }
      ++ranks;
    }
  }
  FirstOwners owners;
  const KeyAndOwner* previous = nullptr;
  for (const auto& [copy, held] : copies) {
    if (held.second != held.first->holders) {
      throw Fault("the ranks passed different state: ", in_quotes(copy.first), " is sharded over ",
                  held.first->holders, " ranks from rank ", copy.second, " on, and ", "only ",
                  held.second, " passed it");
    }
    if (previous != nullptr && previous->first == copy.first) {
      owners.insert(*previous);
    }
    previous = &copy;
  }
  return owners;
}

uint64_t hash_of_part(const Shard& shard) {
  return hash_of(layout_of(shard) + serialize(shard.spec().box()) +
                 checksums_of(bytes_in(plain_on_host(shard.local())), [](auto) {}));
}

Verdict verdict_on(const std::vector<Holdings>& holdings, const std::vector<Hashes>& hashes) {
  std::map<KeyAndOwner, std::pair<uint64_t, bool>> sums;  // with whether it is sharded
  for (size_t rank = 0; rank < hashes.size(); ++rank) {
    for (const auto& [key, hash] : hashes[rank]) {
      const Holding& holding = holdings[rank].at(key);
      auto& [sum, is_sharded] = sums[{key, holding.owner}];
      sum += hash;
      is_sharded = holding.holders > 1;
    }
  }
  Verdict verdict;
  for (const auto& [copy, sum] : sums) {
    if (verdict.of_first_copies.emplace(copy.first, sum.first).first->second != sum.first &&
        sum.second) {
      verdict.differing.push_back(copy);
    }
  }
  return verdict;
}

/// An agreement compares the ranks' step counts, which each group keeps for itself.
void agree_in_subgroups(const Stages& stages, const std::map<std::string, Shard>& tensors) {
  std::vector<Group> seen{stages.group()};
  for (const auto& [key, shard] : tensors) {
    if (is_distributed(shard) && std::ranges::count(seen, shard.group()) == 0) {
      seen.emplace_back(shard.group()).communicator().agree(stages.site());
    }
  }
}

}  // namespace

Copies::Copies(const Stages& stages, const std::map<std::string, Shard>& tensors, Compare compare) {
  if (stages.size() == 1) {
    return;
  }
  std::string lines;
  Holdings own;
  for (const auto& [key, shard] : tensors) {
    if (shard.group() == stages.group()) {
      lines += c10::str(in_quotes(key), " as ", layout_of(shard), "\n");
    } else {
      own[key] = {.owner = owner_of(shard, stages.group()),
                  .holders = shard.group().size(),
                  .layout = is_distributed(shard) ? layout_of(shard) : "not sharded"};
    }
  }
  stages.require_same(lines);
  const std::vector<Holdings> holdings = stages.gather(own);
  const FirstOwners owners = stages.run_on_first([&] { return first_owners_of(holdings); });
  stages.run([&] { agree_in_subgroups(stages, tensors); });

  Hashes hashes;
  stages.run([&] {
    for (const auto& [key, holding] : own) {
      if (owners.contains(key) && (compare == Compare::kAll || has_own_group(tensors.at(key)))) {
        hashes[key] = hash_of_part(tensors.at(key));
      }
    }
  });
  const std::vector<Hashes> all = stages.gather(hashes);
  const Verdict verdict = stages.run_on_first([&] { return verdict_on(holdings, all); });
  for (const auto& [key, holding] : own) {
    if (const auto first = owners.find(key);
        first != owners.end() && first->second != holding.owner) {
      later_[key] =
          holding.holders > 1
              ? std::ranges::binary_search(verdict.differing, KeyAndOwner(key, holding.owner))
              : hashes.contains(key) && hashes.at(key) != verdict.of_first_copies.at(key);
    }
  }
}

}  // namespace shardine::detail
