// Note [Shared weights]
// Each weight exists once on the host. A rank's shard is its own rows in a shared view, so every
// shared byte has one writer. Wholes lie in a second, private view of the same memory: it follows
// the owners' writes, and a forward that edits a weight changes only its own copy of the page.
// Owners write outside passes and wholes are read inside them, so the meetings are all the
// ordering that is needed.

#include "comm/shared/staged_reducer.h"
#include "device/memory.h"
#include "engine/exchange.h"

#include <algorithm>
#include <cstring>

namespace shardine::detail {

/// The weights that were placed together.
class Arena {
 public:
  Arena(const Descriptor& file, size_t bytes)
      : shards(std::make_shared<Mapping>(file, bytes, Mapping::Writes::kShared)),
        wholes(std::make_shared<Mapping>(file, bytes, Mapping::Writes::kPrivate)) {}

  /// Adds the members whose whole differs from the shards.
  void find_edits(Parameters& edited) {
    written = wholes->written();
    for (const auto& member : written.empty() ? Members() : members) {
      const auto parameter = member.lock();
      if (parameter && parameter->arena.get() == this && differs(*parameter)) {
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

 private:
  [[nodiscard]] bool differs(const Parameter& parameter) const {
    const int64_t end = parameter.arena_offset + static_cast<int64_t>(parameter.whole_bytes());
    return std::ranges::any_of(written, [&](const Range& range) {
      const int64_t from = std::max(range.begin, parameter.arena_offset);
      const int64_t to = std::min(range.begin + range.size, end);
      return from < to && std::memcmp(wholes->data() + from, shards->data() + from, to - from) != 0;
    });
  }
};

namespace {

class SharedExchange final : public Exchange {
 public:
  explicit SharedExchange(Communicator& communicator)
      : communicator_(communicator),
        reducer_(communicator, dynamic_cast<SharedTransport&>(communicator.transport())) {}

  void place(const Site& site, const Parameters& parameters) override {
    int64_t size = Ring::kLine;  // a mapping cannot be empty
    for (const auto& parameter : parameters) {
      size += Ring::padded(static_cast<int64_t>(parameter->whole_bytes()));
    }
    const auto arena = std::make_shared<Arena>(share_file(site, size), size);
    int64_t offset = 0;
    for (const auto& parameter : parameters) {
      if (parameter->cut().is_replicated()) {
        parameter->place();
        continue;
      }
      const size_t bytes = parameter->whole_bytes();
      std::byte* rows =
          arena->shards->data() + offset + parameter->bytes(communicator_.rank()).begin;
      parameter->place(borrowed_memory(rows, arena->shards));
      parameter->memory = tensor_on(
          storage_on(borrowed_memory(arena->wholes->data() + offset, arena->wholes), bytes),
          {static_cast<int64_t>(bytes)}, {1}, at::kByte);
      parameter->arena = arena;
      parameter->arena_offset = offset;
      arena->members.push_back(parameter);
      offset += Ring::padded(static_cast<int64_t>(bytes));
    }
  }

  std::vector<std::string> open_backward(const Site& site, std::string_view body) override {
    reducer_.before_opening();
    std::vector<std::string> bodies = communicator_.meet(site, body);
    reducer_.after_opening();
    return bodies;
  }

  void offer(Reduction reduction) override { reducer_.offer(std::move(reduction)); }

  void fetch(const Site& site, const Parameters& needed, const Parameters& /*next*/) override {
    inspect(needed);
    reducer_.advance(site);
  }

  std::vector<std::string> close(const Site& site, std::string_view body) override {
    reducer_.finish(site);
    return communicator_.meet(site, body);
  }

  void abandon() override { reducer_.abandon(); }

  void inspect(const Parameters& parameters) override {
    for (const auto& parameter : parameters) {
      if (parameter->arena) {
        parameter->arena->is_scanned = false;
        if (std::ranges::find(used_, parameter->arena) == used_.end()) {
          used_.push_back(parameter->arena);
        }
      }
    }
  }

  Parameters edited() override {
    Parameters edited;
    for (const auto& arena : used_) {
      arena->find_edits(edited);
      arena->is_scanned = true;
    }
    return edited;
  }

  void end_pass() override {
    for (const auto& arena : std::exchange(used_, {})) {
      for (const Range& range : arena->is_scanned ? arena->written : arena->wholes->written()) {
        arena->wholes->discard(range);
      }
    }
  }

 private:
  Descriptor share_file(const Site& site, int64_t size) {
    Descriptor file;
    if (communicator_.rank() == 0) {
      file = make_memory_file(size);
    }
    // Sent only once every rank is sure to take it, so that none is left in a socket.
    communicator_.meet(site);
    communicator_.await(site, [&](Clock::time_point /*deadline*/) {
      if (communicator_.rank() == 0) {
        communicator_.neighbours().send_to_all(file);
      }
    });
    communicator_.meet(site);
    return communicator_.rank() == 0 ? std::move(file) : communicator_.neighbours().receive(0);
  }

  Communicator& communicator_;
  StagedReducer reducer_;
  std::vector<std::shared_ptr<Arena>> used_;  ///< in this pass
};

}  // namespace

std::unique_ptr<Exchange> make_shared_exchange(Communicator& communicator) {
  return std::make_unique<SharedExchange>(communicator);
}

}  // namespace shardine::detail
