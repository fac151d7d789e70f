#pragma once

// Note [Checksums on an accelerator]
// A checksum is the sum of the 32-bit words, each times an odd weight that follows from its
// position, in 64 bits. So it sees any one word change, and any two trade places. It is linear,
// which lets threads take the bytes in any order and in pieces of any size.
//
// This header is all of the kernel but its launch and the sum over threads. It needs no ATen, so a
// device's compiler builds it for a plugin, and the tests run the same code thread by thread.

#include <c10/macros/Macros.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace shardine::detail::checksums {

inline constexpr int kThreads = 256;
/// What a block reads at a time.
inline constexpr int64_t kTile = int64_t{64} * kThreads;
inline constexpr std::array<uint32_t, 2> kFactors{0x9E3779B1U, 0x85EBCA77U};
inline constexpr int kShift = 15;

/// `size` bytes, which are stored as runs of `run` bytes, one every `pitch` bytes.
struct Region {
  const std::byte* data;
  int64_t size;
  int64_t run;
  int64_t pitch;
};

/// As many as fit into a kernel's arguments.
struct Regions {
  std::array<Region, 96> each;
  int count;
};

/// Adds the checksum of each region to its sum, on the current stream of the current device.
using Launcher = void (*)(const Regions& regions, uint64_t* sums);

C10_HOST_DEVICE constexpr int64_t tiles_in(int64_t bytes) { return (bytes + kTile - 1) / kTile; }
C10_HOST_DEVICE constexpr int64_t tiles_of(const Region& region) {
  return region.size == 0 ? 0 : (region.size + region.run - 1) / region.run * tiles_in(region.run);
}

/// The term of a word, or of a part of one, that begins at this byte.
C10_HOST_DEVICE inline uint64_t term(uint32_t bits, int64_t position) {
  constexpr uint32_t kFirst = kFactors[0];
  constexpr uint32_t kSecond = kFactors[1];
  uint32_t weight = static_cast<uint32_t>(position >> 2) * kFirst;
  weight = ((weight ^ (weight >> kShift)) * kSecond) | 1U;
  return uint64_t{bits << (8 * (position & 3))} * weight;
}

struct alignas(16) FourWords {
  std::array<uint32_t, 4> words;
};

/// One thread's part of `size` bytes, the first of which has this position.
template <typename Piece>
C10_HOST_DEVICE uint64_t sum_of_pieces(const std::byte* data, int size, int64_t position,
                                       int thread) {
  constexpr int kWidth = sizeof(Piece);
  uint64_t sum = 0;
  for (int at = thread * kWidth; at + kWidth <= size; at += kThreads * kWidth) {
    const Piece piece = *reinterpret_cast<const Piece*>(data + at);
    if constexpr (std::is_same_v<Piece, FourWords>) {
      for (int i = 0; i < 4; ++i) {
        sum += term(piece.words[i], position + at + (int64_t{4} * i));
      }
    } else {
      sum += term(piece, position + at);
    }
  }
  if (const int at = size - 1 - thread; thread < size % kWidth) {
    sum += term(static_cast<uint8_t>(data[at]), position + at);
  }
  return sum;
}

/// One thread's part of a tile.
C10_HOST_DEVICE inline uint64_t sum_of_share(const Region& region, int64_t tile, int thread) {
  const int64_t run = tile / tiles_in(region.run);
  const int64_t offset = (tile - (run * tiles_in(region.run))) * kTile;
  const int64_t position = (run * region.run) + offset;
  int64_t left = region.run - offset;
  left = left < region.size - position ? left : region.size - position;
  if (left <= 0) {
    return 0;
  }
  const auto size = static_cast<int>(left < kTile ? left : kTile);
  const std::byte* data = region.data + (run * region.pitch) + offset;
  const uint64_t low_bits = reinterpret_cast<uintptr_t>(data) | static_cast<uint64_t>(position);
  if (low_bits % sizeof(FourWords) == 0) {
    return sum_of_pieces<FourWords>(data, size, position, thread);
  }
  return low_bits % 2 == 0 ? sum_of_pieces<uint16_t>(data, size, position, thread)
                           : sum_of_pieces<uint8_t>(data, size, position, thread);
}

}  // namespace shardine::detail::checksums
