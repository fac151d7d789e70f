#include "optim/aten/codec.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>

namespace shardine::detail {
namespace {

constexpr int64_t kLow32Bits = 0xffffffff;

/// As [rows, blocks, `codec::kBlock`], padded with zeros.
at::Tensor in_blocks(const at::Tensor& tensor, const at::Tensor& scales) {
  const at::Tensor rows = tensor.flatten(1);
  return at::constant_pad_nd(rows, {0, (scales.size(1) * codec::kBlock) - rows.size(1)})
      .reshape({scales.size(0), scales.size(1), codec::kBlock});
}

at::Tensor out_of_blocks(const at::Tensor& blocks, const at::Tensor& like) {
  return blocks.flatten(1).narrow(1, 0, like.flatten(1).size(1)).reshape(like.sizes());
}

/// The low 32 bits of the product. As a signed number, the factor keeps it within 64 bits.
at::Tensor times(const at::Tensor& bits, uint32_t factor) {
  return bits.mul(static_cast<int32_t>(factor)).bitwise_and_(kLow32Bits);
}

at::Tensor level_of(const at::Tensor& numbers, bool are_means) {
  return are_means ? numbers.mul(numbers.abs()) : numbers.square().square_();
}

}  // namespace

at::Tensor decoded(const at::Tensor& codes, const at::Tensor& scales) {
  const at::Tensor numbers = in_blocks(codes.to(at::kFloat), scales);
  return out_of_blocks(
      level_of(numbers, codes.scalar_type() == at::kChar).mul_(scales.unsqueeze(2)), codes);
}

void encode(const at::Tensor& values, const at::Tensor& codes, const at::Tensor& scales,
            const at::Tensor& noise) {
  const bool are_means = codes.scalar_type() == at::kChar;
  const at::Tensor blocks = in_blocks(values.to(codes.device(), at::kFloat), scales);
  const at::Tensor wanted = blocks.abs();
  const float highest = are_means ? codec::Means::level(127) : codec::Squares::level(255);
  scales.copy_(wanted.amax(2).mul_(1 / highest).clamp_min_(FLT_MIN));
  wanted.mul_(scales.reciprocal().unsqueeze(2)).nan_to_num_(0);
  const at::Tensor numbers = are_means ? wanted.sqrt().floor_().clamp_(0, 126)
                                       : wanted.sqrt().sqrt_().floor_().clamp_(2, 254);
  const at::Tensor below = level_of(numbers, are_means);
  const at::Tensor gap = level_of(numbers.add(1), are_means).sub_(below);
  if (noise.defined()) {
    gap.mul_(
        in_blocks(noise.bitwise_right_shift(10).to(at::kFloat).add_(0.5).div_(1 << 22), scales));
  } else {
    gap.mul_(0.5);
  }
  numbers.add_(wanted.sub_(below).gt(gap));
  codes.copy_(
      out_of_blocks(numbers.mul_(are_means ? blocks.sign().nan_to_num_(1) : blocks.gt(0)), codes));
}

at::Tensor noise_like(const at::Tensor& like, const codec::Coding& coding, size_t operand) {
  const at::TensorOptions longs = like.options().dtype(at::kLong);
  const at::Tensor starts = at::arange(like.numel() / coding.row_size, longs)
                                .mul_(coding.row_stride)
                                .add_(coding.first_index);
  const at::Tensor indices = starts.unsqueeze(1).add(at::arange(coding.row_size, longs));
  at::Tensor bits = times(indices.bitwise_and_(kLow32Bits), codec::kStride)
                        .add_(int64_t{codec::key_of(coding, operand)})
                        .bitwise_and_(kLow32Bits);
  const auto folded = [&](int shift) { return bits.bitwise_xor(bits.bitwise_right_shift(shift)); };
  bits = times(folded(16), codec::kFirstMultiplier);
  bits = times(folded(15), codec::kSecondMultiplier);
  return folded(16).view(like.sizes());
}

at::Tensor rounded_to_bfloat16(const at::Tensor& values, const at::Tensor& noise) {
  const at::Tensor bits = values.view(at::kInt).add(noise.bitwise_right_shift(16).to(at::kInt));
  return values.where(values.isnan(), bits.bitwise_and_(-0x10000).view(at::kFloat));
}

}  // namespace shardine::detail
