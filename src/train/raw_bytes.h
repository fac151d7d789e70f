#pragma once

// Numbers as the little-endian bytes that files hold.

#include <bit>
#include <string>
#include <string_view>

namespace shardine::detail {

static_assert(std::endian::native == std::endian::little);

template <typename Number>
std::string raw_bytes(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

/// Reads the first bytes. If there are too few, the higher ones are 0.
template <typename Number>
Number from_raw_bytes(std::string_view bytes) {
  Number number = 0;
  bytes.copy(reinterpret_cast<char*>(&number), sizeof(number));
  return number;
}

}  // namespace shardine::detail
