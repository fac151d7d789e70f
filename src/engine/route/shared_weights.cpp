#include "engine/route/shared_weights.h"

#include "comm/backends.h"
#include "comm/shared/mapping.h"
#include "comm/shared/ring.h"
#include "device/host_memory.h"
#include "device/memory.h"
#include "engine/route/fork_guard.h"

#include <algorithm>
#include <cstring>
#include <map>

namespace shardine::detail {

/// The weights that were placed together.
struct SharedWeights::Arena {
  Arena(const Descriptor& file, size_t bytes)
      : shards(std::make_shared<Mapping>(file, bytes, Mapping::Writes::kShared)),
        unsharded(std::make_shared<Mapping>(file, bytes, Mapping::Writes::kPrivate)) {}

  /// Whether these bytes differ between the two mappings, in the pages that were written.
  [[nodiscard]] bool differs(Range bytes) const {
    return std::ranges::any_of(written, [&](const Range& range) {
      const int64_t from = std::max(range.begin, bytes.begin);
      const int64_t to = std::min(range.begin + range.size, bytes.begin + bytes.size);
      return from < to &&
             std::memcmp(unsharded->data() + from, shards->data() + from, to - from) != 0;
    });
  }

  std::shared_ptr<Mapping> shards;
  std::shared_ptr<Mapping> unsharded;
  std::vector<std::weak_ptr<Parameter>> members;
  /// The written pages of `unsharded`, if `is_scanned` says that none was used since the scan.
  std::vector<Range> written;
  bool is_scanned = false;
  bool is_used = false;  ///< in this pass
};

struct SharedWeights::Entry final : StoreEntry {
  std::shared_ptr<Arena> arena;
  Range bytes;
  at::Tensor cast_shard;  ///< where the owner publishes a shard of another dtype
};

const SharedWeights::Entry* SharedWeights::entry_of(const Parameter& parameter) const {
  return parameter.storage().entry_in<Entry>(*this);
}

// All ranks must decide alike, so every shard group must be on one host.
bool SharedWeights::can_share(const Parameter& parameter) const {
  const ShardSpec& spec = parameter.spec();
  return !spec.is_replicated() && parameter.storage().holds_values() &&
         parameter.device().is_cpu() && !parameter.has_custom_all_gather() &&
         std::ranges::all_of(spec.replica_group().ranks(), [&](int rank) {
           return communicator_.shares_memory_among(spec.shard_group(rank).ranks());
         });
}

void SharedWeights::place(const Site& site, const ParameterList& parameters) {
  std::map<std::pair<int, std::vector<int>>, ParameterList> by_mesh;
  ParameterList others;
  for (const auto& parameter : parameters) {
    // A reduction by collectives could not agree on this later, in the middle of a schedule.
    communicator_.backends().prepare(site, parameter->device());
    const RankMesh& mesh = parameter->spec().mesh();
    (can_share(*parameter) ? by_mesh[{mesh.shards(), mesh.ranks()}] : others).push_back(parameter);
  }
  for (const auto& [mesh, some] : by_mesh) {
    if (!place_in_one_arena(site, some)) {
      others.insert(others.end(), some.begin(), some.end());
    }
  }
  others_.place(site, others);
}

bool SharedWeights::place_in_one_arena(const Site& site, const ParameterList& parameters) {
  int64_t size = Ring::kLine;  // a mapping cannot be empty
  for (const auto& parameter : parameters) {
    size += Ring::padded(static_cast<int64_t>(parameter->storage().full_size()));
  }
  const Subgroup ranks = parameters[0]->spec().shard_group();
  const std::shared_ptr<Arena> arena = make_arena(site, ranks, size);
  if (!arena) {
    return false;
  }
  const auto bytes_in = [](const std::shared_ptr<Mapping>& mapping, Range range) {
    return tensor_on(
        storage_on(borrowed_memory(mapping->data() + range.begin, mapping), range.size),
        {range.size}, {1}, at::kByte);
  };
  int64_t offset = 0;
  for (const auto& parameter : parameters) {
    ParameterStorage& storage = parameter->storage();
    auto entry = std::make_unique<Entry>();
    entry->store = this;
    entry->arena = arena;
    entry->bytes = {.begin = offset, .size = static_cast<int64_t>(storage.full_size())};
    entry->memory = bytes_in(arena->unsharded, entry->bytes);
    Range own = storage.spec().bytes(storage.element_size());
    own.begin += offset;
    offset += Ring::padded(entry->bytes.size);
    if (storage.is_converted()) {
      entry->cast_shard = bytes_in(arena->shards, own);
      storage.place(std::move(entry));
    } else {
      storage.place(std::move(entry),
                    borrowed_memory(arena->shards->data() + own.begin, arena->shards));
      lock_in_forked_children(storage.shard_bytes().storage());
    }
    lock_in_forked_children(parameter->unsharded().storage());
    arena->members.push_back(parameter);
    note_freed(own.size);
  }
  // Each rank makes some of the huge pages, which spreads them over the NUMA nodes; then all map
  // them. That is done last, or the memory of all weights would be taken before any is freed.
  communicator_.agree(site);
  arena->shards->use_huge_pages(ranks.index(), ranks.size());
  communicator_.agree(site);
  arena->shards->use_huge_pages();
  arena->unsharded->use_huge_pages();
  return true;
}

std::shared_ptr<SharedWeights::Arena> SharedWeights::make_arena(const Site& site,
                                                                const Subgroup& ranks,
                                                                int64_t size) {
  std::string problem;
  const auto attempt = [&](c10::function_ref<void()> step) {
    try {
      step();
    } catch (const Error& error) {
      problem = problem.empty() ? error.what() : problem;
    }
  };
  // A file is sent only once every rank is sure to take it, so that none is left in a socket.
  communicator_.agree(site);
  Descriptor file;
  attempt([&] {
    file = ranks.index() == 0 ? make_memory_file(size) : Descriptor();
    for (int index = 1; file && index < ranks.size(); ++index) {
      communicator_.neighbours().send(file, ranks[index]);
    }
  });
  communicator_.agree(site);
  std::shared_ptr<Arena> arena;
  attempt([&] {
    if (ranks.index() != 0) {
      file = communicator_.neighbours().receive(ranks[0]);
    }
    arena = std::make_shared<Arena>(file, size);
  });
  const std::vector<bool> have_failed = communicator_.agree(site, !problem.empty());
  const auto first = std::ranges::find(have_failed, true);
  if (first - have_failed.begin() == communicator_.rank()) {
    warn_of_no_shared_memory(communicator_.rank(), problem);
  }
  return first == have_failed.end() ? arena : nullptr;
}

void SharedWeights::publish(const Parameter& parameter) {
  if (const Entry* entry = entry_of(parameter); entry != nullptr && entry->cast_shard.defined()) {
    parameter.storage().convert_shard(entry->cast_shard);
  }
}

void SharedWeights::all_gather(const Site& site, const ParameterList& needed,
                               const ParameterList& next) {
  if (has_stale_pages_) {
    discard_edited_pages();
  }
  expect_writes(needed);
  others_.all_gather(site, needed, next);
}

void SharedWeights::expect_writes(const ParameterList& parameters) {
  for (const auto& parameter : parameters) {
    if (const Entry* entry = entry_of(*parameter)) {
      entry->arena->is_scanned = false;
      if (!std::exchange(entry->arena->is_used, true)) {
        used_.push_back(entry->arena);
      }
    }
  }
}

ParameterList SharedWeights::written() {
  ParameterList edited;
  for (const auto& arena : used_) {
    arena->written = arena->unsharded->written();
    arena->is_scanned = true;
    if (arena->written.empty()) {
      continue;
    }
    for (const auto& member : arena->members) {
      auto parameter = member.lock();
      const Entry* entry = parameter ? entry_of(*parameter) : nullptr;
      if (entry != nullptr && entry->arena == arena && arena->differs(entry->bytes)) {
        edited.push_back(std::move(parameter));
      }
    }
  }
  return edited;
}

void SharedWeights::discard_edited_pages() {
  for (; !used_.empty(); used_.pop_back()) {
    Arena& arena = *used_.back();
    for (const Range& range : arena.is_scanned ? arena.written : arena.unsharded->written()) {
      arena.unsharded->discard(range);
    }
    arena.is_used = false;
  }
  has_stale_pages_ = false;
}

void SharedWeights::end_pass() noexcept {
  try {
    discard_edited_pages();
  } catch (const std::exception&) {
    has_stale_pages_ = true;  // the next all-gather tries again, and throws
  }
  others_.end_pass();
}

}  // namespace shardine::detail
