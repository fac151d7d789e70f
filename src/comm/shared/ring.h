#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

namespace shardine::detail {

/// A bounded stream of bytes in shared memory, from one process to one other. The writer alone
/// moves `written`, `origin` and `mark`, the reader alone moves `read`. Zeroed memory is an empty
/// ring.
class Ring {
 public:
  /// Positions advance in whole cache lines, so every element is aligned and in one piece.
  static constexpr int64_t kLine = 64;
  static constexpr int64_t padded(int64_t bytes) { return (bytes + kLine - 1) / kLine * kLine; }
  static constexpr int64_t footprint(int64_t capacity) { return (2 * kLine) + capacity; }

  Ring(std::byte* memory, int64_t capacity)
      : counters_(reinterpret_cast<Counters*>(memory)),
        data_(memory + sizeof(Counters)),
        capacity_(capacity) {}

  [[nodiscard]] int64_t capacity() const { return capacity_; }

  /// Writer: the room that follows without wrapping.
  [[nodiscard]] std::span<std::byte> room() const {
    const int64_t at = counters_->written.load(std::memory_order_relaxed);
    return stretch(at, capacity_ - (at - counters_->read.load(std::memory_order_acquire)));
  }
  void commit(int64_t bytes) const {
    counters_->written.fetch_add(padded(bytes), std::memory_order_release);
  }
  /// Writer: if all has been read, goes on at the start of the memory, which is in the cache.
  void rewind() const {
    const int64_t at = counters_->written.load(std::memory_order_relaxed);
    if (counters_->read.load(std::memory_order_acquire) == at) {
      counters_->origin.store(at, std::memory_order_relaxed);  // the next commit publishes it
    }
  }
  /// Writer: declares all that was written so far to be of no use.
  void mark() const { counters_->mark.store(counters_->written.load()); }

  /// Reader: the bytes that follow without wrapping.
  [[nodiscard]] std::span<const std::byte> content() const {
    const int64_t at = counters_->read.load(std::memory_order_relaxed);
    return stretch(at, counters_->written.load(std::memory_order_acquire) - at);
  }
  void consume(int64_t bytes) const {
    counters_->read.fetch_add(padded(bytes), std::memory_order_release);
  }
  void skip_to_mark() const { counters_->read.store(counters_->mark.load()); }

 private:
  struct Counters {
    alignas(kLine) std::atomic<int64_t> written;
    std::atomic<int64_t> origin;  ///< a position that is at the start of the memory
    std::atomic<int64_t> mark;
    alignas(kLine) std::atomic<int64_t> read;
  };
  static_assert(sizeof(Counters) == 2 * kLine && std::atomic<int64_t>::is_always_lock_free);

  [[nodiscard]] std::span<std::byte> stretch(int64_t position, int64_t bytes) const {
    const int64_t offset =
        (position - counters_->origin.load(std::memory_order_relaxed)) % capacity_;
    return {data_ + offset, static_cast<size_t>(std::min(bytes, capacity_ - offset))};
  }

  Counters* counters_;
  std::byte* data_;
  int64_t capacity_;
};

}  // namespace shardine::detail
