#include "checkpoint/portion.h"

#include "checkpoint/crc.h"
#include "checkpoint/optimizer_form.h"
#include "checkpoint/values.h"
#include "comm/collectives.h"
#include "device/memory.h"
#include "sharding/shard_spec.h"

#include <algorithm>

namespace shardine::detail {
namespace {

/// A path as a key. It gets a last "#" if it could be taken for a rank's copy, for the position of
/// a parameter, or for a header's metadata.
std::string unreserved(const std::string& path) {
  const std::string_view stem(path.data(), path.find_last_not_of("0123456789") + 1);
  return stem.ends_with("@rank") || stem == "#" || path == "__metadata__" ? path + "#" : path;
}

uint64_t hash_of_value(const std::string& name, const Json& value) {
  try {
    json_text(name);
    return hash_of(json_text(value));
  } catch (const Fault& fault) {
    throw Fault("in ", in_quotes(name), ", ", fault.what());
  }
}

/// Collective: the optimizers that have local state on any rank. See Note [Local state].
std::set<uint64_t> optimizers_with_local_state(const Stages& stages,
                                               const std::vector<Item>& items) {
  const std::vector<std::string> lists = stages.share([&] {
    Json names = Json::array();
    for (const Item& item : items) {
      if (has_local_state(item)) {
        names.push_back(hash_of(item.name));
      }
    }
    return json_text(names);
  });
  std::set<uint64_t> names;
  for (const std::string& list : lists) {
    names.merge(parse_json(list).get<std::set<uint64_t>>());
  }
  return names;
}

/// The state with a key for each tensor.
struct Keyed {
  std::map<std::string, StoredItem> items;
  std::map<std::string, Shard> tensors;
  std::map<Identity, std::string> keys;
  UniqueNames unique;

  void add(const Item& item, const Group& group) {
    StoredItem& stored = items[item.name] = {
        .kind = item.kind,
        .type = item.type,
        .value = item.kind == kinds::kOptimizer ? stored_optimizer(item, keys) : item.value,
        .attachments = item.attachments};
    // In the front end's order, so that a tie goes by its first name.
    std::multimap<size_t, std::pair<Json*, std::string>> places;
    each_named_tensor_in(stored.value, item.name, [&](Json& index, const std::string& path) {
      places.emplace(index.get<size_t>(), std::pair(&index, path));
    });
    for (const auto& [index, place] : places) {
      const Shard& shard = item.tensors.at(index);
      check_storable(place.second, shard, group);
      if (shard.local().is_meta()) {
        throw Fault(in_quotes(place.second), " is on the meta device, and has no values");
      }
      std::string& key = keys[identity_of(shard)];
      if (key.empty()) {
        key = unique(unreserved(place.second));
        tensors.emplace(key, shard);
      }
      *place.first = key;
    }
  }

  /// What all ranks must have alike.
  [[nodiscard]] std::string outline() const {
    std::string lines;
    for (const auto& [name, item] : items) {
      lines += c10::str("the ", item.kind, " ", in_quotes(name), "\n");
    }
    for (const auto& [key, shard] : tensors) {
      if (is_spread(shard)) {
        lines += c10::str(in_quotes(key), " as ", whole_type(shard).text(), " in ",
                          shard.replicas(), " replicas\n");
      }
    }
    return lines;
  }

  /// Of each tensor that is this rank's own.
  [[nodiscard]] Json fingerprints() const {
    Json prints = Json::object();
    for (const auto& [key, shard] : tensors) {
      if (!is_spread(shard)) {
        prints[key] = hash_of(whole_type(shard).text() +
                              checksums_of(bytes_in(plain_on_host(shard.local())), [](auto) {}));
      }
    }
    return prints;
  }
};

Portion::Part part_to_write(std::string key, const Shard& shard) {
  const PlainTensorScope plain;
  const TensorType whole = whole_type(shard);
  if (shard.shape().empty()) {
    return {std::move(key), whole, {0, shard.group().rank() == 0 ? 1 : 0}, shard.local()};
  }
  const int replica = shard.group().rank() / spec_of(shard).shards();
  const Range own = ShardSpec(shard.local().sizes(), shard.replicas()).rows(replica);
  return {std::move(key),
          whole,
          {shard.first_row() + own.begin, own.size},
          shard.local().narrow(0, own.begin, own.size)};
}

/// `first` and `own` are the fingerprints of rank 0 and of this rank.
Portion portion_beside(const Json& first, const Json& own, Keyed& keyed, int rank) {
  Portion portion;
  std::map<std::string, std::string> renamed;
  for (const auto& [key, shard] : keyed.tensors) {
    if (rank == 0 || is_spread(shard)) {
      portion.parts.push_back(part_to_write(key, shard));
    } else if (first["tensors"].value(key, Json()) != own["tensors"][key]) {
      renamed[key] = key + suffix_of_rank(rank);
      portion.parts.push_back(part_to_write(renamed[key], shard));
    }
  }
  for (auto& [name, item] : keyed.items) {
    each_tensor_in(item.value, name, [&](Json& key, const std::string&) {
      if (const auto found = renamed.find(key.get<std::string>()); found != renamed.end()) {
        key = found->second;
      }
    });
    if (rank == 0 || first["items"][name] != hash_of_value(name, item.value)) {
      portion.items[name] = std::move(item);
    }
  }
  return portion;
}

}  // namespace

std::string checksums_of(std::string_view bytes, c10::function_ref<void(std::string_view)> visit) {
  constexpr int64_t kStepBytes = int64_t{512} << 10;
  std::string checksums;
  for (size_t block = 0; block < bytes.size(); block += kBlockBytes) {
    uint32_t crc = 0;
    for (size_t at = block; at < std::min(bytes.size(), block + kBlockBytes); at += kStepBytes) {
      crc = crc32c(bytes.substr(at, kStepBytes), crc);
      visit(bytes.substr(at, kStepBytes));
    }
    checksums += crc_text(crc);
  }
  return checksums;
}

Portion portion_of(const Stages& stages, const std::vector<Item>& items) {
  const std::set<uint64_t> local = optimizers_with_local_state(stages, items);
  Keyed keyed;
  Json own = Json::object();
  stages.run([&] {
    // Optimizers last, since they go by the keys of their parameters.
    for (const bool optimizers : {false, true}) {
      for (const Item& item : items) {
        if ((item.kind == kinds::kOptimizer) != optimizers) {
          continue;
        }
        if (optimizers && local.contains(hash_of(item.name))) {
          keyed.add(with_local_state(item), stages.group());
        } else {
          keyed.add(item, stages.group());
        }
      }
    }
    for (const auto& [name, item] : keyed.items) {
      own["items"][name] = hash_of_value(name, item.value);
    }
    own["tensors"] = stages.size() > 1 ? keyed.fingerprints() : Json::object();
  });
  stages.require_same(keyed.outline());
  const std::string first_text = stages.run_on_first([&] { return json_text(own); });

  Portion portion;
  stages.run([&] { portion = portion_beside(parse_json(first_text), own, keyed, stages.rank()); });
  return portion;
}

}  // namespace shardine::detail
