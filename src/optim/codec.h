#pragma once

// Note [Small state]
// A step computes in fp32. These functions come between it and memory, on every device.
//
// 8-bit state is stored in blocks, each with a scale from its largest magnitude. A block is a
// stretch of one row of the full tensor, so that it is the same under any sharding by rows.
// An average with a sign is stored by its square root, and one of squares by its fourth root. So
// both follow gradients that are 16,000 times smaller than the block's largest, as beside an
// outlier feature.
//
// Small state is always rounded at random. An average with β = 0.999 changes by less than the
// distance between two codes, so rounded to the nearest it would never move. The random bits depend
// only on the step, the parameter's position in its optimizer, and the element's index in the full
// tensor.
//
// This header needs no ATen. aten/codec.h has the same arithmetic on tensors.

#include <shardine/optim/rule.h>

#include <c10/macros/Macros.h>
#include <c10/util/bit_cast.h>

#include <cfloat>
#include <cmath>
#include <cstdint>

namespace shardine::detail::codec {

/// The elements that share a scale.
inline constexpr int kBlock = 256;
inline constexpr uint32_t kStride = 0x9e3779b9U;  ///< 2³² over the golden ratio
inline constexpr uint32_t kFirstMultiplier = 0x7feb352dU;
inline constexpr uint32_t kSecondMultiplier = 0x846ca68bU;

/// How one update is stored.
struct Coding {
  bool is_on = false;
  bool rounds_weights = false;
  bool rounds_state = false;  ///< state that is bf16
  uint32_t key = 0;           ///< of the step and the parameter
  /// The local tensor is rows of `row_size`. In the full tensor the first starts at `first_index`,
  /// and each next one `row_stride` later.
  int64_t first_index = 0;
  int64_t row_size = 0;
  int64_t row_stride = 0;

  [[nodiscard]] constexpr int64_t blocks_per_row() const {
    return (row_size + kBlock - 1) / kBlock;
  }
  [[nodiscard]] constexpr uint32_t index_of(int64_t row, int64_t column) const {
    return static_cast<uint32_t>(first_index + (row * row_stride) + column);
  }
};

/// A bijection in which each bit of the input changes each of the output half of the time.
C10_HOST_DEVICE C10_ALWAYS_INLINE uint32_t mixed(uint32_t bits) {
  bits = (bits ^ (bits >> 16U)) * kFirstMultiplier;
  bits = (bits ^ (bits >> 15U)) * kSecondMultiplier;
  return bits ^ (bits >> 16U);
}

/// `operand` is the slot of a state tensor, or `kMostState` for the weights.
C10_HOST_DEVICE C10_ALWAYS_INLINE uint32_t key_of(const Coding& coding, size_t operand) {
  return mixed(coding.key + static_cast<uint32_t>(operand));
}

C10_HOST_DEVICE C10_ALWAYS_INLINE uint32_t noise(uint32_t key, uint32_t index) {
  return mixed((index * kStride) + key);
}

/// Between 0 and 1, and neither.
C10_HOST_DEVICE C10_ALWAYS_INLINE float fraction_of(uint32_t noise) {
  return (static_cast<float>(static_cast<int32_t>(noise >> 10U)) + 0.5F) * (1.0F / (1U << 22U));
}

/// One of the two nearest bf16 values, with the expectation `value`.
C10_HOST_DEVICE C10_ALWAYS_INLINE float round_to_bfloat16(float value, uint32_t noise) {
  const auto rounded =
      c10::bit_cast<float>((c10::bit_cast<uint32_t>(value) + (noise >> 16U)) & 0xffff0000U);
  return std::isnan(value) ? value : rounded;
}

/// Magnitudes are ordered as these bits are, with NaN above all.
C10_HOST_DEVICE C10_ALWAYS_INLINE uint32_t magnitude_bits(float value) {
  return c10::bit_cast<uint32_t>(value) & 0x7fffffffU;
}

/// The codes from `kLowest` to `kHighest`, of which c stands for c² or c⁴ times the scale.
template <bool kIsFourth, int kLowest, int kHighest>
struct Levels {
  C10_HOST_DEVICE C10_ALWAYS_INLINE static constexpr float level(float code) {
    return kIsFourth ? (code * code) * (code * code) : code * code;
  }
  /// NaN stays.
  C10_HOST_DEVICE C10_ALWAYS_INLINE static float scale_of(float largest) {
    const float scale = largest * (1 / level(kHighest));
    return scale < FLT_MIN ? FLT_MIN : scale;
  }
  /// One of the two nearest codes, so that the expectation of its level is right.
  C10_HOST_DEVICE C10_ALWAYS_INLINE static int32_t code_of(float size, float scale,
                                                           float fraction) {
    const float wanted = size * (1 / scale);
    const float root = kIsFourth ? std::sqrt(std::sqrt(wanted)) : std::sqrt(wanted);
    const float bounded = root > kLowest ? root : kLowest;  // also if it is NaN
    const auto code = static_cast<int32_t>(bounded < kHighest - 1 ? bounded : kHighest - 1);
    const auto number = static_cast<float>(code);
    const float below = level(number);
    return code + (wanted - below > fraction * (level(number + 1) - below) ? 1 : 0);
  }
};

struct Means : Levels<false, 0, 127> {
  using Code = int8_t;

  C10_HOST_DEVICE C10_ALWAYS_INLINE static Code encode(float value, float scale, float fraction) {
    const int32_t code = code_of(std::fabs(value), scale, fraction);
    return static_cast<Code>(value < 0 ? -code : code);
  }
  C10_HOST_DEVICE C10_ALWAYS_INLINE static float decode(Code code, float scale) {
    const auto number = static_cast<float>(code);
    return number * std::fabs(number) * scale;
  }
};

/// Only zero becomes zero, since a rule divides by it. The root of the lowest level is to the
/// highest as that of `Means` is, or the rounding of a mean could make a step several times too
/// long.
struct Squares : Levels<true, 2, 255> {
  using Code = uint8_t;

  C10_HOST_DEVICE C10_ALWAYS_INLINE static Code encode(float value, float scale, float fraction) {
    const int32_t code = code_of(value, scale, fraction);
    return static_cast<Code>(value > 0 ? code : 0);
  }
  C10_HOST_DEVICE C10_ALWAYS_INLINE static float decode(Code code, float scale) {
    return level(static_cast<float>(code)) * scale;
  }
};

}  // namespace shardine::detail::codec
