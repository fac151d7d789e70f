#pragma once

#include "device/threads.h"

#include <algorithm>
#include <cstdint>
#include <span>

namespace shardine::detail {

template <typename Item>
int64_t total_size(std::span<const Item> items) {
  int64_t total = 0;
  for (const Item& item : items) {
    total += item.size();
  }
  return total;
}

/// Lays all items end to end, gives each thread an equal stretch, and calls
/// `action(thread, item, begin, count)` for each piece. Threads start once, however many items.
template <typename Item, typename Action>
void for_each_chunk(std::span<const Item> items, int threads, const Action& action) {
  const int64_t total = total_size(items);
  run_on_threads(threads, [&](int thread) {
    int64_t begin = total / threads * thread;
    int64_t end = thread + 1 == threads ? total : total / threads * (thread + 1);
    for (auto item = items.begin(); item != items.end() && end > 0; ++item) {
      const int64_t from = std::max<int64_t>(begin, 0);
      if (const int64_t to = std::min(end, item->size()); from < to) {
        action(thread, *item, from, to - from);
      }
      begin -= item->size();
      end -= item->size();
    }
  });
}

}  // namespace shardine::detail
