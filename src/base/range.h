#pragma once

#include <cstdint>

namespace shardine::detail {

/// Consecutive rows, elements or bytes.
struct Range {
  int64_t begin = 0;
  int64_t size = 0;
};

}  // namespace shardine::detail
