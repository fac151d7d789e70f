#pragma once

// How much of the host's memory this process uses, in bytes. Mapped files do not count.

#include <atomic>
#include <cstdint>
#include <thread>

namespace shardine::detail {

/// A page that several processes map counts in part, so that the ranks' figures add up.
double proportional_memory();

/// Gives the system what this process has freed and its allocator still keeps.
void return_freed_memory();
/// The same for malloc alone, once so many bytes have added up to enough. It keeps freed blocks of
/// up to 32 MB, so a model that is replaced a weight at a time would otherwise exist twice.
void note_freed(int64_t bytes);

/// For new memory that is about to be filled, which takes half as long with fewer page faults.
void prefer_huge_pages(void* data, int64_t bytes);

/// The most by which it has risen since this was made.
class PeakMemory {
 public:
  PeakMemory();
  /// Private memory is watched all the time, and shared memory, which is slow to read, only here.
  double read();

 private:
  double private_before_;
  double shared_before_;
  double most_shared_ = 0;
  std::atomic<double> most_private_ = 0;
  std::jthread watcher_;
};

}  // namespace shardine::detail
