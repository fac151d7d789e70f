#include "checkpoint/portion.h"

#include "checkpoint/format/crc.h"
#include "checkpoint/format/values.h"
#include "checkpoint/optimizer_codec.h"
#include "comm/exchanges.h"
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
std::set<std::string> optimizers_with_local_state(const Stages& stages,
                                                  const std::vector<Item>& items) {
  const auto own_names = [&] {
    std::vector<std::string> names;
    for (const Item& item : items) {
      if (!item.optimizer.local_names.empty()) {
        names.push_back(item.name);
      }
    }
    return names;
  };
  std::set<std::string> names;
  for (const std::vector<std::string>& theirs : stages.share(own_names)) {
    names.insert(theirs.begin(), theirs.end());
  }
  return names;
}

/// Hashes of what each rank has a copy of. A rank writes its copy only if it differs from rank 0's.
struct CopyHashes {
  std::map<std::string, uint64_t> tensors;  ///< by key
  std::map<std::string, uint64_t> values;   ///< by the name of the item

  static auto fields(auto& self) { return std::tie(self.tensors, self.values); }
};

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
        .value = item.kind == kinds::kOptimizer ? encode_optimizer(item, keys) : item.value,
        .attachments = item.attachments};
    // In the front end's order, so that a tie goes by its first name.
    std::multimap<size_t, std::pair<Json*, std::string>> references;
    each_named_tensor_in(stored.value, item.name, [&](Json& index, const std::string& path) {
      references.emplace(index.get<size_t>(), std::pair(&index, path));
    });
    for (const auto& [index, reference] : references) {
      const Shard& shard = item.tensors.at(index);
      check_storable(reference.second, shard, group);
      if (shard.local().is_meta()) {
        throw Fault(in_quotes(reference.second), " is on the meta device, and has no values");
      }
      std::string& key = keys[identity_of(shard)];
      if (key.empty()) {
        key = unique(unreserved(reference.second));
        tensors.emplace(key, shard);
      }
      *reference.first = key;
    }
  }

  /// What all ranks must have alike.
  [[nodiscard]] std::string outline() const {
    std::string lines;
    for (const auto& [name, item] : items) {
      lines += c10::str("the ", item.kind, " ", in_quotes(name), "\n");
    }
    for (const auto& [key, shard] : tensors) {
      if (is_distributed(shard)) {
        lines += c10::str(in_quotes(key), " as ", full_type(shard).text(), " in ", shard.replicas(),
                          " replicas\n");
      }
    }
    return lines;
  }

  /// Of each tensor that is this rank's own.
  [[nodiscard]] std::map<std::string, uint64_t> hashes_of_tensors() const {
    std::map<std::string, uint64_t> hashes;
    for (const auto& [key, shard] : tensors) {
      if (!is_distributed(shard)) {
        hashes[key] = hash_of(full_type(shard).text() +
                              checksums_of(bytes_in(plain_on_host(shard.local())), [](auto) {}));
      }
    }
    return hashes;
  }
};

Portion::Part part_to_write(std::string key, const Shard& shard) {
  const PlainTensorScope plain;
  const TensorType type = full_type(shard);
  if (shard.shape().empty()) {
    return {std::move(key), type, {0, shard.group().rank() == 0 ? 1 : 0}, shard.local()};
  }
  const Subgroup replicas = shard.spec().replica_group();
  const Range own = chunk_of(shard.local().size(0), replicas.size(), replicas.index());
  return {std::move(key),
          type,
          {shard.first_row() + own.begin, own.size},
          shard.local().narrow(0, own.begin, own.size)};
}

/// `first` is rank 0's, and `own` is this rank's.
Portion portion_beside(const CopyHashes& first, const CopyHashes& own, Keyed& keyed, int rank) {
  Portion portion;
  std::map<std::string, std::string> renamed;
  for (const auto& [key, shard] : keyed.tensors) {
    if (rank == 0 || is_distributed(shard)) {
      portion.parts.push_back(part_to_write(key, shard));
    } else if (!first.tensors.contains(key) || first.tensors.at(key) != own.tensors.at(key)) {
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
    if (rank == 0 || first.values.at(name) != hash_of_value(name, item.value)) {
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
  const std::set<std::string> local = optimizers_with_local_state(stages, items);
  Keyed keyed;
  CopyHashes own;
  stages.run([&] {
    // Optimizers last, since they go by the keys of their parameters.
    for (const bool optimizers : {false, true}) {
      for (const Item& item : items) {
        if ((item.kind == kinds::kOptimizer) != optimizers) {
          continue;
        }
        if (optimizers && local.contains(item.name)) {
          keyed.add(with_local_state(item), stages.group());
        } else {
          keyed.add(item, stages.group());
        }
      }
    }
    for (const auto& [name, item] : keyed.items) {
      own.values[name] = hash_of_value(name, item.value);
    }
    if (stages.size() > 1) {
      own.tensors = keyed.hashes_of_tensors();
    }
  });
  stages.require_same(keyed.outline());
  const CopyHashes first = stages.run_on_first([&] { return own; });

  Portion portion;
  stages.run([&] { portion = portion_beside(first, own, keyed, stages.rank()); });
  return portion;
}

}  // namespace shardine::detail
