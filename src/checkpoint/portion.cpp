#include "checkpoint/portion.h"

#include "checkpoint/copies.h"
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
  return without_rank(path) != path || stem == "#" || path == "__metadata__" ? path + "#" : path;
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
      check_savable(reference.second, shard, group);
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
    return lines;
  }
};

Portion::Part part_to_write(std::string key, const Shard& shard) {
  const PlainTensorScope plain;
  const Box box = shard.spec().box();
  if (shard.shape().empty()) {
    return {std::move(key), full_type(shard), box,
            shard.group().rank() == 0 ? shard.local() : at::Tensor()};
  }
  const Subgroup replicas = shard.spec().replica_group();
  const Range own = chunk_of(box.rows().size, replicas.size(), replicas.index());
  return {std::move(key), full_type(shard), box.with_rows({box.rows().begin + own.begin, own.size}),
          shard.local().narrow(0, own.begin, own.size)};
}

/// `first_values` has a hash of each of rank 0's.
Portion portion_beside(const std::map<std::string, uint64_t>& first_values, const Copies& copies,
                       Keyed& keyed, const Group& group) {
  Portion portion;
  std::map<std::string, std::string> renamed;
  for (const auto& [key, shard] : keyed.tensors) {
    if (copies.is_first(key)) {
      portion.parts.push_back(part_to_write(key, shard));
    } else if (copies.differs(key)) {
      renamed[key] = key + suffix_of_rank(owner_of(shard, group));
      portion.parts.push_back(part_to_write(renamed[key], shard));
      portion.parts.back().is_marked_sharded = has_own_group(shard);
    }
  }
  for (auto& [name, item] : keyed.items) {
    each_tensor_in(item.value, name, [&](Json& key, const std::string&) {
      if (const auto found = renamed.find(key.get<std::string>()); found != renamed.end()) {
        key = found->second;
      }
    });
    if (group.rank() == 0 || first_values.at(name) != hash_of_value(name, item.value)) {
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
  std::map<std::string, uint64_t> values;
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
      values[name] = hash_of_value(name, item.value);
    }
  });
  stages.require_same(keyed.outline());
  const Copies copies(stages, keyed.tensors, Copies::Compare::kAll);
  const auto first_values = stages.run_on_first([&] { return values; });

  Portion portion;
  stages.run([&] { portion = portion_beside(first_values, copies, keyed, stages.group()); });
  return portion;
}

}  // namespace shardine::detail
