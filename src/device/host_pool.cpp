#include "device/host_pool.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

namespace shardine::detail {
namespace {

constexpr size_t kSegment = size_t{256} << 20;
/// torch's alignment.
constexpr size_t kGranule = 64;

std::atomic<int> pool_scopes = 0;
thread_local int lasting_scopes = 0;

class PoolingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const bool is_pooled = bytes >= HostPool::kSmallest && bytes <= HostPool::kLargest &&
                           pool_scopes.load(std::memory_order_relaxed) > 0 && lasting_scopes == 0;
    void* data = is_pooled ? host_pool().allocate(bytes) : nullptr;
    if (data == nullptr) {
      return torchs_->allocate(bytes);
    }
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, release, c10::kCPU};
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void release(void* data) {
    c10::profiledCPUMemoryReporter().Delete(data);
    if (!host_pool().release(data)) {
      c10::free_cpu(data);
    }
  }

  c10::Allocator* torchs_ = c10::GetDefaultCPUAllocator();
};

void install_pool() {
#ifndef __SANITIZE_ADDRESS__  // which sees only what malloc gives out
  if (c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator()) {
    const auto unlock = [] { host_pool().mutex().unlock(); };
    ::pthread_atfork([] { host_pool().mutex().lock(); }, unlock, unlock);
    c10::SetCPUAllocator(new PoolingAllocator);
  }
#endif
}

}  // namespace

HostPool& host_pool() {
  static auto* const kPool = new HostPool;  // tensors may outlive any static
  return *kPool;
}

void HostPool::add_free(char* start, size_t bytes) {
  free_.emplace(start, bytes);
  free_by_size_.emplace(bytes, start);
}

size_t HostPool::take_free(std::map<char*, size_t>::iterator block) {
  const size_t bytes = block->second;
  free_by_size_.erase({bytes, block->first});
  free_.erase(block);
  return bytes;
}

void* HostPool::allocate(size_t bytes) {
  // One granule more, so that tensors of a power of two do not all start in one set of the cache.
  bytes = ((bytes + kGranule - 1) / kGranule * kGranule) + kGranule;
  const std::scoped_lock lock(mutex_);
  auto best = free_by_size_.lower_bound({bytes, nullptr});
  if (best == free_by_size_.end()) {
    void* segment =
        ::mmap(nullptr, kSegment, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (segment == MAP_FAILED) {
      return nullptr;
    }
    ::madvise(segment, kSegment, MADV_HUGEPAGE);
    add_free(static_cast<char*>(segment), kSegment);
    best = std::prev(free_by_size_.end());
  }
  char* start = best->second;
  if (const size_t size = take_free(free_.find(start)); size > bytes) {
    add_free(start + bytes, size - bytes);
  }
  taken_.emplace(start, bytes);
  most_taken_ = std::max(most_taken_, bytes_taken_ += bytes);
  return start;
}

bool HostPool::release(void* data) {
  const std::scoped_lock lock(mutex_);
  const auto entry = taken_.extract(data);
  if (!entry) {
    return false;
  }
  char* start = static_cast<char*>(data);
  size_t bytes = entry.mapped();
  bytes_taken_ -= bytes;
  const auto after = free_.lower_bound(start);
  if (after != free_.begin()) {
    if (const auto before = std::prev(after); before->first + before->second == start) {
      start = before->first;
      bytes += take_free(before);
    }
  }
  if (after != free_.end() && after->first == start + bytes) {
    bytes += take_free(after);
  }
  add_free(start, bytes);
  return true;
}

void HostPool::trim(size_t unless_within) {
  const std::scoped_lock lock(mutex_);
  if (most_taken_ - bytes_taken_ <= unless_within) {
    return;
  }
  most_taken_ = bytes_taken_;
  const auto page = static_cast<size_t>(::sysconf(_SC_PAGESIZE));
  for (auto [block, bytes] : free_) {
    size_t left = bytes;
    if (void* start = block; std::align(page, page, start, left) != nullptr) {
      ::madvise(start, left / page * page, MADV_DONTNEED);
    }
  }
}

LastingTensorScope::LastingTensorScope() { ++lasting_scopes; }
LastingTensorScope::~LastingTensorScope() { --lasting_scopes; }

HostPoolScope::HostPoolScope() {
  static std::once_flag once;
  std::call_once(once, install_pool);
  ++pool_scopes;
}

HostPoolScope::~HostPoolScope() {
  // What is kept saves the next pass its page faults, and nothing outside a pass can use it.
  constexpr size_t kMostKept = size_t{512} << 20;
  if (--pool_scopes == 0) {
    host_pool().trim(kMostKept);
  }
}

}  // namespace shardine::detail
