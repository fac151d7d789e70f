#include "timeline.h"

#include "device/streams.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>

namespace simulated {
namespace {

void join(Clock& clock, const Clock& other) {
  std::ranges::transform(clock, other, clock.begin(),
                         [](uint64_t a, uint64_t b) { return std::max(a, b); });
}

void protect(uintptr_t address, size_t bytes, int rights) {
  ::mprotect(reinterpret_cast<void*>(address), bytes, rights);  // NOLINT(*-int-to-ptr)
}

}  // namespace

void* Timeline::allocate(size_t bytes, bool is_pinned) {
  if (bytes == 0) {
    return nullptr;
  }
  void* data =
      is_pinned ? ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                : std::aligned_alloc(64, (bytes + 63) / 64 * 64);
  std::memset(data, 0xff, bytes);  // NaN in every dtype
  blocks_.emplace(reinterpret_cast<uintptr_t>(data), Block{bytes, is_pinned, Current::stream()});
  if (!is_pinned) {
    counts.bytes_in_use += static_cast<int64_t>(bytes);
    counts.peak_bytes = std::max(counts.peak_bytes, counts.bytes_in_use);
    touch(data, bytes, /*is_write=*/true);
  }
  return data;
}

void Timeline::free(void* data) {
  if (data == nullptr) {
    return;
  }
  const auto node = blocks_.extract(reinterpret_cast<uintptr_t>(data));
  const Block& block = node.mapped();
  if (block.is_pinned) {  // torch's own allocator keeps it until its copies are through
    busy_pinned_.erase(node.key());
    ::munmap(data, block.bytes);
    return;
  }
  Clock clock = now(block.stream);
  for (const int stream : block.recorded) {
    join(clock, now(stream));
  }
  for (const Access& access : block.accesses) {
    if (clock.at(access.stream) < access.time) {
      report(block, "stream " + std::to_string(block.stream) + " frees", access);
    }
  }
  counts.bytes_in_use -= static_cast<int64_t>(block.bytes);
  std::free(data);  // NOLINT(*-no-malloc)
}

Timeline::Blocks::iterator Timeline::find(const void* data) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  const auto after = blocks_.upper_bound(address);
  if (after == blocks_.begin()) {
    return blocks_.end();
  }
  const auto found = std::prev(after);
  return address < found->first + found->second.bytes ? found : blocks_.end();
}

bool Timeline::is_pinned(const void* data) {
  const auto found = find(data);
  return found != blocks_.end() && found->second.is_pinned;
}

void Timeline::report(const Block& block, const std::string& what, const Access& earlier) {
  races += what + " " + std::to_string(block.bytes) + " bytes that stream " +
           std::to_string(earlier.stream) + " may still " +
           (earlier.is_write ? "write\n" : "read\n");
}

void Timeline::touch(const void* data, size_t bytes, bool is_write) {
  const auto found = bytes > 0 ? find(data) : blocks_.end();
  if (found == blocks_.end()) {
    return;
  }
  const int current_stream = Current::stream();
  Clock& clock = clocks_.at(current_stream);
  join(clock, host_);
  const auto begin = reinterpret_cast<uintptr_t>(data);
  const Access access{begin, begin + bytes, current_stream, ++clock.at(current_stream), is_write};
  Block& block = found->second;
  std::erase_if(block.accesses, [&](const Access& earlier) {
    const bool is_ordered = clock.at(earlier.stream) >= earlier.time;
    if (!is_ordered && earlier.begin < access.end && access.begin < earlier.end &&
        (is_write || earlier.is_write)) {
      report(block, "stream " + std::to_string(current_stream) + (is_write ? " writes" : " reads"),
             earlier);
    }
    return is_ordered && access.begin <= earlier.begin && earlier.end <= access.end &&
           (is_write || !earlier.is_write);
  });
  block.accesses.push_back(access);
  if (block.is_pinned) {
    busy_pinned_.insert(found->first);
  }
}

void Timeline::touch_here(const void* data, size_t bytes, bool is_write) {
  if (data == nullptr || bytes == 0) {
    return;
  }
  const auto found = find(data);
  if (found == blocks_.end() || found->second.is_pinned ||
      found->second.stream / kStreamsPerDevice != Current::device ||
      reinterpret_cast<uintptr_t>(data) + bytes > found->first + found->second.bytes) {
    races += "device " + std::to_string(Current::device) + " uses memory that is not its own\n";
  }
  touch(data, bytes, is_write);
}

void Timeline::record_stream(const void* data, int stream) {
  if (const auto found = find(data); found != blocks_.end()) {
    found->second.recorded.insert(stream);
  }
}

void Timeline::open_pinned() {
  for (const uintptr_t address : busy_pinned_) {
    protect(address, blocks_.at(address).bytes, PROT_READ | PROT_WRITE);
  }
}

void Timeline::protect_pinned() {
  std::erase_if(busy_pinned_, [&](uintptr_t address) {
    Block& block = blocks_.at(address);
    std::erase_if(block.accesses,
                  [&](const Access& access) { return host_.at(access.stream) >= access.time; });
    const int readable =
        std::ranges::any_of(block.accesses, &Access::is_write) ? PROT_NONE : PROT_READ;
    protect(address, block.bytes, block.accesses.empty() ? PROT_READ | PROT_WRITE : readable);
    return block.accesses.empty();
  });
}

bool Timeline::note_fault(const void* address) {
  const auto found = find(address);
  if (found == blocks_.end() || !found->second.is_pinned) {
    return false;
  }
  if (Block& block = found->second; !block.accesses.empty()) {
    report(block, "the host uses", block.accesses.back());
    block.accesses.clear();
  }
  protect_pinned();
  return true;
}

Clock Timeline::now(int stream) {
  join(clocks_.at(stream), host_);
  return clocks_.at(stream);
}

void Timeline::wait(int stream, const Clock& event) { join(clocks_.at(stream), event); }

void Timeline::wait_on_host(const Clock& event) {
  join(host_, event);
  protect_pinned();
}

bool Timeline::is_done(const Clock& event) const {
  return std::ranges::equal(host_, event, std::greater_equal());
}

void Timeline::drain(int stream) {
  ++counts.host_syncs;
  wait_on_host(now(stream));
}

bool Timeline::drops_this_wait() {
  const shardine::detail::Caller* caller = shardine::detail::current_wait();
  if (caller == nullptr) {
    return false;
  }
  const std::string name =
      std::filesystem::path(caller->file).filename().string() + ":" + std::to_string(caller->line);
  waits.insert(name);
  return name == dropped_wait;
}

}  // namespace simulated

using simulated::Timeline;

SimulatedCounts simulated_counts() {
  const auto timeline = Timeline::get();
  const SimulatedCounts counts = timeline->counts;
  timeline->counts.peak_bytes = counts.bytes_in_use;
  return counts;
}

const char* simulated_take_races() {
  static std::string taken;
  taken = std::exchange(Timeline::get()->races, {});
  return taken.c_str();
}

const char* simulated_waits() {
  static std::string lines;
  lines.clear();
  const auto timeline = Timeline::get();
  for (const std::string& name : timeline->waits) {
    lines += name + "\n";
  }
  return lines.c_str();
}

void simulated_drop_wait(const char* name) { Timeline::get()->dropped_wait = name; }

void simulated_synchronize() {
  const auto timeline = Timeline::get();
  for (int stream = 1; stream < simulated::kStreams; ++stream) {
    timeline->wait_on_host(timeline->now(stream));
  }
  timeline->drain(0);
}

int simulated_device() { return simulated::Current::device; }

void simulated_set_device(int index) { simulated::Current::device = index; }
