#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstddef>
#include <cstdint>

namespace shardine::detail {

struct CodeKernels;

/// What cannot be used in place passes through blocks of this many elements, in the L1 cache.
inline constexpr int64_t kBlock = 512;

template <typename T>
using Block = std::array<T, kBlock>;

/// A host tensor as a row of real numbers; a complex element is two. It borrows the tensor.
class Operand {
 public:
  enum class Order : uint8_t {
    kMemory,  ///< as they are stored; the tensor is dense
    kIndex,   ///< with the last index running fastest
  };

  Operand() = default;
  /// For reading only, so that a copy-on-write tensor stays one.
  static Operand to_read(const at::Tensor& tensor, Order order);
  static Operand to_write(const at::Tensor& tensor, Order order);

  explicit operator bool() const { return tensor_ != nullptr; }
  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] at::ScalarType dtype() const { return dtype_; }

  /// Whether `load` and `store` copy nothing. `T` is float or double.
  template <typename T>
  [[nodiscard]] bool is_direct() const {
    return tensor_ == nullptr || (!is_strided_ && dtype_ == c10::CppTypeToScalarType<T>::value);
  }
  /// The elements from `begin` on: in place if it is direct, else `count` of them in `block`.
  template <typename T>
  T* load(int64_t begin, int64_t count, Block<T>& block) const;
  /// Writes back what `load` returned, or any other block.
  template <typename T>
  void store(int64_t begin, int64_t count, const T* values) const;
  /// Rounds values as `store` would.
  void round(const float* values, int64_t count, Block<float>& rounded) const;

 private:
  Operand(const at::Tensor& tensor, const void* data, Order order);
  template <typename Action>
  void for_each_address(int64_t begin, int64_t count, const Action& action) const;

  const c10::TensorImpl* tensor_ = nullptr;
  std::byte* data_ = nullptr;
  int64_t size_ = 0;
  at::ScalarType dtype_{};
  bool is_strided_ = false;
};

/// The same for 8-bit state, whose blocks are loaded and stored whole. See Note [Small state].
class CodedOperand {
 public:
  CodedOperand() = default;
  /// Both may be undefined.
  CodedOperand(const at::Tensor& codes, const at::Tensor& scales);

  explicit operator bool() const { return kernels_ != nullptr; }
  /// `first_block` is that of the element `begin`.
  float* load(int64_t begin, int64_t first_block, int64_t count, Block<float>& block) const;
  /// `key` and `index` are for `codec::noise`.
  void store(int64_t begin, int64_t first_block, int64_t count, const float* values, uint32_t key,
             uint32_t index) const;

 private:
  const CodeKernels* kernels_ = nullptr;
  std::byte* codes_ = nullptr;
  float* scales_ = nullptr;
};

}  // namespace shardine::detail
