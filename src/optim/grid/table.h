#pragma once

// Note [The grid]
// On an accelerator a step is one kernel for each format. The tensors of a format are laid end to
// end as a table of rows, each split into blocks of equal size. The host sorts tensors into
// formats, so a kernel's loop tests no dtype and no alignment.
//
// The headers of this folder are all of those kernels but their launch. They name no device and
// need no ATen, so a device's compiler builds them for a plugin, and the tests run the same code
// thread by thread.

#include "optim/codec.h"

#include <shardine/optim/rule.h>

#include <c10/macros/Macros.h>

#include <array>
#include <cstddef>
#include <cstdint>

namespace shardine::detail::grid {

inline constexpr int kThreads = 256;
/// Enough work to pay for a block's search for its row.
inline constexpr int kBlockSize = 64 * kThreads;
/// The most that a thread loads at once, in bytes.
inline constexpr int kVectorBytes = 16;

enum class Element : uint8_t { kFloat, kDouble, kBFloat16, kHalf };

constexpr int size_of(Element element) {
  if (element == Element::kDouble) {
    return sizeof(double);
  }
  return element == Element::kFloat ? sizeof(float) : 2;
}

/// How the arrays of a row are stored. In all but the last three, they are aligned and hold whole
/// vectors, and the gradient has the weight's dtype.
enum class Format : uint8_t {
  kFloat,
  kBFloat16,
  kHalf,
  kBFloat16WithMaster,  ///< and fp32 state
  kHalfWithMaster,
  kLoose,  ///< any dtypes but double, an element at a time
  kLooseDouble,
  kCoded,  ///< as `kLoose`, and rounded at random; see coded.h
};
inline constexpr size_t kFormats = 8;

/// Adjacent real numbers in the device's memory. `data` is null for a tensor that is not kept.
struct Array {
  void* data = nullptr;
  Element element = Element::kFloat;
};

/// 8-bit state. `codes` is null where there is none.
struct Codes {
  void* codes = nullptr;
  float* scales = nullptr;
};

/// One parameter. For a norm, only `grad` is set.
struct Row {
  /// In the format `kCoded`, it counts the end of each row up to a whole block of codes.
  int64_t size = 0;
  int64_t first_block = 0;
  Array param = {};
  Array grad = {};
  Array master = {};
  std::array<Array, optim::rules::kMostState> state = {};
  std::array<Codes, optim::rules::kMostState> codes = {};
  codec::Coding coding = {};
  double unscale = 1;
  double clip = 1;
  const double* clip_on_device = nullptr;  ///< a further factor, if it is not null
  alignas(double) std::array<std::byte, 128> coefficients{};  ///< a `Rule<double>`
};

struct Table {
  const Row* rows;  ///< on the device, and none is empty
  int64_t row_count;
  int64_t blocks;
};

constexpr int64_t blocks_for(int64_t size) { return (size + kBlockSize - 1) / kBlockSize; }

/// The elements of a row that one block takes.
struct Chunk {
  const Row& row;
  int64_t begin;
  int size;
};

C10_HOST_DEVICE inline Chunk chunk_of(const Table& table, int64_t block) {
  int64_t low = 0;
  for (int64_t high = table.row_count; high - low > 1;) {
    const int64_t middle = low + ((high - low) / 2);
    (table.rows[middle].first_block <= block ? low : high) = middle;
  }
  const Row& row = table.rows[low];
  const int64_t begin = (block - row.first_block) * kBlockSize;
  return {row, begin,
          row.size - begin < kBlockSize ? static_cast<int>(row.size - begin) : kBlockSize};
}

}  // namespace shardine::detail::grid
