#include "checkpoint/format/crc.h"

#include <array>
#include <bit>
#include <cstring>

namespace shardine::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

/// Row k advances a byte that is followed by k zero bytes.
constexpr auto kCrcTables = [] {
  constexpr uint32_t kPolynomial = 0x82f63b78;
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) {
        crc = (crc >> 1) ^ ((crc & 1) != 0 ? kPolynomial : 0);
      }
      table[byte] = crc;
    }
  }
  return tables;
}();

uint64_t word_at(std::string_view bytes) {
  uint64_t word = 0;
  std::memcpy(&word, bytes.data(), sizeof(word));
  return word;
}

#ifdef __x86_64__
__attribute__((target("sse4.2"))) uint32_t hardware_crc32c(std::string_view bytes, uint32_t crc) {
  uint64_t state = ~crc;
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    state = __builtin_ia32_crc32di(state, word_at(bytes));
  }
  return portable_crc32c(bytes, ~static_cast<uint32_t>(state));
}
#endif

}  // namespace

uint32_t portable_crc32c(std::string_view bytes, uint32_t crc) {
  crc = ~crc;
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    const uint64_t word = word_at(bytes) ^ crc;
    crc = 0;
    for (size_t i = 0; i < 8; ++i) {
      crc ^= kCrcTables[7 - i][(word >> (8 * i)) & 0xff];
    }
  }
  for (const char byte : bytes) {
    crc = (crc >> 8) ^ kCrcTables[0][(crc ^ static_cast<unsigned char>(byte)) & 0xff];
  }
  return ~crc;
}

uint32_t crc32c(std::string_view bytes, uint32_t crc) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) {
    return hardware_crc32c(bytes, crc);
  }
#endif
  return portable_crc32c(bytes, crc);
}

std::string crc_text(uint32_t crc) {
  std::string text(kCrcDigits, '0');
  for (size_t digit = kCrcDigits; digit-- > 0; crc >>= 4) {
    text[digit] = "0123456789abcdef"[crc & 0xf];
  }
  return text;
}

}  // namespace shardine::detail
