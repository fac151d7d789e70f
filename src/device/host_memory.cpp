#include "device/host_memory.h"

#include "device/host_pool.h"

#include <malloc.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <initializer_list>
#include <memory>
#include <string>

namespace shardine::detail {
namespace {

double bytes_listed(const char* path, std::initializer_list<std::string_view> names) {
  std::ifstream file(path);
  double total = 0;
  for (std::string word; file >> word;) {
    if (double kilobytes = 0; std::ranges::count(names, word) > 0 && file >> kilobytes) {
      total += kilobytes * 1024;
    }
  }
  return total;
}

double private_memory() { return bytes_listed("/proc/self/status", {"RssAnon:"}); }
double shared_memory() { return bytes_listed("/proc/self/smaps_rollup", {"Pss_Shmem:"}); }

void trim_heap() {
#ifdef __GLIBC__
  ::malloc_trim(0);
#endif
}

double private_memory_in_use() {
  return_freed_memory();  // or it would be used again unseen
  return private_memory();
}

}  // namespace

void return_freed_memory() {
  host_pool().trim();
  trim_heap();
}

void note_freed(int64_t bytes) {
  constexpr int64_t kBetweenReturns = 64 << 20;
  static std::atomic<int64_t> freed = 0;
  if (freed.fetch_add(bytes) + bytes > kBetweenReturns) {
    freed = 0;
    trim_heap();
  }
}

void prefer_huge_pages(void* data, int64_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20;
  auto left = static_cast<size_t>(bytes);
  if (std::align(kHugePage, kHugePage, data, left) != nullptr) {
    ::madvise(data, left / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
}

double proportional_memory() {
  return bytes_listed("/proc/self/smaps_rollup", {"Pss_Anon:", "Pss_Shmem:"});
}

PeakMemory::PeakMemory()
    : private_before_(private_memory_in_use()),
      shared_before_(shared_memory()),
      watcher_([this](const std::stop_token& stop) {
        while (!stop.stop_requested()) {
          most_private_ = std::max<double>(most_private_, private_memory());
          std::this_thread::sleep_for(std::chrono::milliseconds(5));
        }
      }) {}

double PeakMemory::read() {
  most_shared_ = std::max(most_shared_, shared_memory() - shared_before_);
  return std::max({most_private_.load(), private_memory(), private_before_}) - private_before_ +
         most_shared_;
}

}  // namespace shardine::detail
