#pragma once

#include "accelerator.h"

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace simulated {

inline constexpr int kDevices = 8;
/// Streams are numbered through all devices. Each one's first is its default stream.
inline constexpr int kStreamsPerDevice = 16;
inline constexpr int kStreams = kDevices * kStreamsPerDevice;
inline constexpr int kBackendStream = kStreamsPerDevice - 1;

/// This thread's current device, and its current stream on each.
struct Current {
  static inline thread_local int device = 0;
  static inline thread_local std::array<int, kDevices> streams{};

  static int stream() { return (device * kStreamsPerDevice) + streams.at(device); }
  static bool is_default_stream() { return streams.at(device) == 0; }
};

/// For each stream, how much of its work is known to be done.
using Clock = std::array<uint64_t, kStreams>;

/// The order of all work, and all memory.
class Timeline {
 public:
  /// Locks it for as long as the result lives.
  static auto get() {
    struct Locked {
      Timeline* operator->() const { return timeline; }
      std::unique_lock<std::recursive_mutex> lock;
      Timeline* timeline;
    };
    static auto* const timeline = new Timeline;  // tensors may be freed after all destructors
    return Locked{std::unique_lock(timeline->mutex_), timeline};
  }

  void* allocate(size_t bytes, bool is_pinned);
  void free(void* data);
  [[nodiscard]] bool is_pinned(const void* data);

  /// Queues an access on the current stream. Memory that it does not know is passed over.
  void touch(const void* data, size_t bytes, bool is_write);
  /// The same for a kernel, which can reach only the current device.
  void touch_here(const void* data, size_t bytes, bool is_write);
  /// That memory is reused only after what the stream has queued when it is freed.
  void record_stream(const void* data, int stream);
  /// Lets the simulation reach pinned memory, and locks again what copies may still use.
  void open_pinned();
  void protect_pinned();
  /// The host has touched protected memory. Returns false if it is not the accelerator's.
  bool note_fault(const void* address);

  Clock now(int stream);
  void wait(int stream, const Clock& event);
  void wait_on_host(const Clock& event);
  [[nodiscard]] bool is_done(const Clock& event) const;
  /// A host sync.
  void drain(int stream);
  /// Notes the wait that Shardine is asking for, if any, and says whether to leave it out.
  bool drops_this_wait();

  SimulatedCounts counts{};
  std::string races;
  std::set<std::string> waits;
  std::string dropped_wait;

 private:
  struct Access {
    uintptr_t begin;
    uintptr_t end;
    int stream;
    uint64_t time;
    bool is_write;
  };
  struct Block {
    size_t bytes;
    bool is_pinned;
    int stream;
    std::vector<Access> accesses = {};
    std::set<int> recorded = {};
  };
  using Blocks = std::map<uintptr_t, Block>;

  Blocks::iterator find(const void* data);
  void report(const Block& block, const std::string& what, const Access& earlier);

  std::recursive_mutex mutex_;
  std::array<Clock, kStreams> clocks_{};
  Clock host_{};
  Blocks blocks_;
  std::set<uintptr_t> busy_pinned_;
};

}  // namespace simulated
