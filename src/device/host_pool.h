#pragma once

// Note [The pool]
// torch asks malloc for aligned memory, which takes a slightly larger block than it keeps. So glibc
// cannot put a tensor where one of the same size was, once a small object has settled beside it. A
// pass makes and frees activations and unsharded gradients among thousands of such objects, and
// the heap grew to several times what was alive. While a pass computes on the CPU, tensors of
// middle size therefore come from a pool that has nothing else in it. Smaller ones are malloc's,
// and so are larger ones, which it maps one by one.

#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

namespace shardine::detail {

/// Best fit, in which neighbouring free blocks merge. Any thread may call it.
class HostPool {
 public:
  static constexpr size_t kSmallest = size_t{64} << 10;
  static constexpr size_t kLargest = size_t{32} << 20;

  /// Null if the system has no memory for it.
  void* allocate(size_t bytes);
  /// Returns false for memory that is not the pool's.
  bool release(void* data);
  /// Gives the system the pages of all free blocks, if more than so many bytes of them were used.
  void trim(size_t unless_within = 0);

  std::mutex& mutex() { return mutex_; }

 private:
  void add_free(char* start, size_t bytes);
  size_t take_free(std::map<char*, size_t>::iterator block);

  std::mutex mutex_;
  std::map<char*, size_t> free_;
  std::set<std::pair<size_t, char*>> free_by_size_;
  std::unordered_map<void*, size_t> taken_;
  size_t bytes_taken_ = 0;
  size_t most_taken_ = 0;  ///< since the last trim
};

/// While one lives, torch's CPU allocator serves from the pool. A program that has set an allocator
/// of its own keeps it.
class HostPoolScope {
 public:
  HostPoolScope();
  HostPoolScope(const HostPoolScope&) = delete;
  HostPoolScope& operator=(const HostPoolScope&) = delete;
  ~HostPoolScope();
};

/// While one lives, this thread's tensors are malloc's. It is for those that outlive the pass,
/// which would split the pool's free memory for good.
class LastingTensorScope {
 public:
  LastingTensorScope();
  LastingTensorScope(const LastingTensorScope&) = delete;
  LastingTensorScope& operator=(const LastingTensorScope&) = delete;
  ~LastingTensorScope();
};

/// The one that those scopes use.
HostPool& host_pool();

}  // namespace shardine::detail
