#include "engine/route/shared_weights.h"

#include "comm/shared/mapping.h"
#include "comm/shared/ring.h"
#include "device/memory.h"
#include "engine/route/fork_guard.h"

#include <algorithm>
#include <cstring>

namespace shardine::detail {

struct SharedWhole {
  std::shared_ptr<Arena> arena;
  int64_t offset;
  at::Tensor cast_rows;  ///< where the owner publishes a shard of another dtype
};

/// The weights that were placed together.
class Arena {
 public:
  Arena(const Descriptor& file, size_t bytes)
      : shards(std::make_shared<Mapping>(file, bytes, Mapping::Writes::kShared)),
        wholes(std::make_shared<Mapping>(file, bytes, Mapping::Writes::kPrivate)) {}

  /// Adds the members whose whole differs from the shards.
  void find_edits(ParameterList& edited) {
    written = wholes->written();
    for (const auto& member : written.empty() ? Members() : members) {
      const auto parameter = member.lock();
      if (parameter && parameter->shared && parameter->shared->arena.get() == this &&
          differs(*parameter)) {
        edited.push_back(parameter);
      }
    }
  }

  using Members = std::vector<std::weak_ptr<Parameter>>;
  std::shared_ptr<Mapping> shards;
  std::shared_ptr<Mapping> wholes;
  Members members;
  /// The written pages of `wholes`, if no whole was used since they were looked for.
  std::vector<Range> written;
  bool is_scanned = false;
  bool is_used = false;  ///< in this pass

 private:
  [[nodiscard]] bool differs(const Parameter& parameter) const {
    const int64_t begin = parameter.shared->offset;
    const int64_t end = begin + static_cast<int64_t>(parameter.whole_bytes());
    return std::ranges::any_of(written, [&](const Range& range) {
      const int64_t from = std::max(range.begin, begin);
      const int64_t to = std::min(range.begin + range.size, end);
      return from < to && std::memcmp(wholes->data() + from, shards->data() + from, to - from) != 0;
    });
  }
};

void SharedWeights::place(const Site& site, const ParameterList& parameters) {
  int64_t size = Ring::kLine;  // a mapping cannot be empty
  for (const auto& parameter : parameters) {
    size += Ring::padded(static_cast<int64_t>(parameter->whole_bytes()));
  }
  const Subgroup ranks = parameters[0]->spec().shard_group();
  const auto arena = std::make_shared<Arena>(share_file(site, ranks, size), size);
  const auto bytes_in = [](const std::shared_ptr<Mapping>& view, int64_t offset, int64_t bytes) {
    return tensor_on(storage_on(borrowed_memory(view->data() + offset, view), bytes), {bytes}, {1},
                     at::kByte);
  };
  int64_t offset = 0;
  for (const auto& parameter : parameters) {
    const auto bytes = static_cast<int64_t>(parameter->whole_bytes());
    const Range own = parameter->bytes(communicator_.rank());
    at::Tensor cast_rows;
    if (parameter->is_converted()) {
      parameter->place();
      cast_rows = bytes_in(arena->shards, offset + own.begin, own.size);
    } else {
      parameter->place(borrowed_memory(arena->shards->data() + offset + own.begin, arena->shards));
      lock_in_forked_children(parameter->rows().storage());
    }
    lock_in_forked_children(parameter->whole().storage());
    parameter->memory = bytes_in(arena->wholes, offset, bytes);
    parameter->shared = std::make_shared<SharedWhole>(SharedWhole{arena, offset, cast_rows});
    arena->members.push_back(parameter);
    offset += Ring::padded(bytes);
  }
  // Each rank makes some of the huge pages, which spreads them over the NUMA nodes; then all map
  // them. That is done last, or the memory of all weights would be taken before any is freed.
  communicator_.agree(site);
  arena->shards->use_huge_pages(ranks.index(), ranks.size());
  communicator_.agree(site);
  arena->shards->use_huge_pages();
  arena->wholes->use_huge_pages();
}

Descriptor SharedWeights::share_file(const Site& site, const Subgroup& ranks, int64_t size) {
  Descriptor file = ranks.index() == 0 ? make_memory_file(size) : Descriptor();
  // Sent only once every rank is sure to take it, so that none is left in a socket.
  communicator_.agree(site);
  communicator_.await(site, [&](Clock::time_point /*deadline*/) {
    for (int index = 1; file && index < ranks.size(); ++index) {
      communicator_.neighbours().send(file, ranks[index]);
    }
  });
  communicator_.agree(site);
  return file ? std::move(file) : communicator_.neighbours().receive(ranks[0]);
}

void SharedWeights::publish(const Parameter& parameter) {
  if (parameter.shared && parameter.shared->cast_rows.defined()) {
    parameter.convert_rows(parameter.shared->cast_rows);
  }
}

void SharedWeights::note_use(const ParameterList& parameters) {
  for (const auto& parameter : parameters) {
    if (parameter->shared) {
      const std::shared_ptr<Arena>& arena = parameter->shared->arena;
      arena->is_scanned = false;
      if (!std::exchange(arena->is_used, true)) {
        used_.push_back(arena);
      }
    }
  }
}

ParameterList SharedWeights::edited() {
  ParameterList edited;
  for (const auto& arena : used_) {
    arena->find_edits(edited);
    arena->is_scanned = true;
  }
  return edited;
}

void SharedWeights::end_pass() {
  for (const auto& arena : std::exchange(used_, {})) {
    arena->is_used = false;
    for (const Range& range : arena->is_scanned ? arena->written : arena->wholes->written()) {
      arena->wholes->discard(range);
    }
  }
}

}  // namespace shardine::detail
