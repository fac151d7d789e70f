#include "optim/cpu/operand.h"

#include "optim/cpu/kernels.h"

#include <cstring>

namespace shardine::detail {
namespace {

const HalfKernels& half_kernels(at::ScalarType dtype) {
  return dtype == at::kHalf ? best_kernels().float16 : best_kernels().bfloat16;
}

}  // namespace

Operand::Operand(const at::Tensor& tensor, const void* data, Order order)
    : tensor_(tensor.unsafeGetTensorImpl()),
      data_(static_cast<std::byte*>(const_cast<void*>(data))),  // NOLINT(*-const-cast)
      size_(tensor.numel() * (tensor.is_complex() ? 2 : 1)),
      dtype_(c10::toRealValueType(tensor.scalar_type())),
      is_strided_(order == Order::kIndex && !tensor.is_contiguous()) {}

Operand Operand::to_read(const at::Tensor& tensor, Order order) {
  return tensor.defined() ? Operand(tensor, tensor.const_data_ptr(), order) : Operand();
}

Operand Operand::to_write(const at::Tensor& tensor, Order order) {
  return tensor.defined() ? Operand(tensor, tensor.mutable_data_ptr(), order) : Operand();
}

template <typename Action>
void Operand::for_each_address(int64_t begin, int64_t count, const Action& action) const {
  const auto width = static_cast<int64_t>(c10::elementSize(dtype_));
  const int64_t parts = size_ / tensor_->numel();
  const at::IntArrayRef sizes = tensor_->sizes();
  const at::IntArrayRef strides = tensor_->strides();
  for (int64_t done = 0; done < count;) {
    int64_t offset = 0;
    int64_t element = (begin + done) / parts;
    const int64_t left_in_row =
        ((sizes.back() - (element % sizes.back())) * parts) - ((begin + done) % parts);
    for (size_t dim = sizes.size(); dim-- > 0; element /= sizes[dim]) {
      offset += element % sizes[dim] * strides[dim] * parts;
    }
    int64_t part = (begin + done) % parts;
    for (const int64_t end = std::min(count, done + left_in_row); done < end; ++done) {
      action(done, data_ + ((offset + part) * width));
      if (++part == parts) {
        part = 0;
        offset += strides.back() * parts;
      }
    }
  }
}

template <typename T>
T* Operand::load(int64_t begin, int64_t count, Block<T>& block) const {
  if (is_direct<T>()) {
    return tensor_ != nullptr ? reinterpret_cast<T*>(data_) + begin : nullptr;
  }
  if (dtype_ == c10::CppTypeToScalarType<T>::value) {
    for_each_address(begin, count, [&](int64_t i, const std::byte* from) {
      std::memcpy(&block[i], from, sizeof(T));
    });
  } else if constexpr (std::is_same_v<T, float>) {
    Block<uint16_t> halves;
    if (is_strided_) {
      for_each_address(begin, count,
                       [&](int64_t i, const std::byte* from) { std::memcpy(&halves[i], from, 2); });
    }
    half_kernels(dtype_).widen(
        is_strided_ ? halves.data() : reinterpret_cast<uint16_t*>(data_) + begin, block.data(),
        count);
  }
  return block.data();
}

template <typename T>
void Operand::store(int64_t begin, int64_t count, const T* values) const {
  if (is_direct<T>()) {
    return;
  }
  if (dtype_ == c10::CppTypeToScalarType<T>::value) {
    for_each_address(begin, count,
                     [&](int64_t i, std::byte* to) { std::memcpy(to, values + i, sizeof(T)); });
  } else if constexpr (std::is_same_v<T, float>) {
    Block<uint16_t> halves;
    half_kernels(dtype_).narrow(
        values, is_strided_ ? halves.data() : reinterpret_cast<uint16_t*>(data_) + begin, count);
    if (is_strided_) {
      for_each_address(begin, count,
                       [&](int64_t i, std::byte* to) { std::memcpy(to, &halves[i], 2); });
    }
  }
}

void Operand::round(const float* values, int64_t count, Block<float>& rounded) const {
  Block<uint16_t> halves;
  half_kernels(dtype_).narrow(values, halves.data(), count);
  half_kernels(dtype_).widen(halves.data(), rounded.data(), count);
}

CodedOperand::CodedOperand(const at::Tensor& codes, const at::Tensor& scales) {
  if (codes.defined()) {
    kernels_ = codes.scalar_type() == at::kChar ? &best_kernels().means : &best_kernels().squares;
    codes_ = static_cast<std::byte*>(codes.mutable_data_ptr());
    scales_ = scales.mutable_data_ptr<float>();
  }
}

float* CodedOperand::load(int64_t begin, int64_t first_block, int64_t count,
                          Block<float>& block) const {
  kernels_->decode(codes_ + begin, scales_ + first_block, block.data(), count);
  return block.data();
}

void CodedOperand::store(int64_t begin, int64_t first_block, int64_t count, const float* values,
                         uint32_t key, uint32_t index) const {
  kernels_->encode(values, codes_ + begin, scales_ + first_block, count, key, index);
}

template float* Operand::load(int64_t, int64_t, Block<float>&) const;
template double* Operand::load(int64_t, int64_t, Block<double>&) const;
template void Operand::store(int64_t, int64_t, const float*) const;
template void Operand::store(int64_t, int64_t, const double*) const;

}  // namespace shardine::detail
