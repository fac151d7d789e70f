#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace shardine::detail {

/// CRC-32C (Castagnoli). To go on from earlier bytes, pass their CRC.
uint32_t crc32c(std::string_view bytes, uint32_t crc = 0);

/// The same without the CPU's instruction for it.
uint32_t portable_crc32c(std::string_view bytes, uint32_t crc = 0);

inline constexpr size_t kCrcDigits = 8;
/// In lower-case hexadecimal, as the manifest has it.
std::string crc_text(uint32_t crc);

}  // namespace shardine::detail
