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

}  // namespace

at::Tensor decoded(const at::Tensor& codes, const at::Tensor& scales) {
  const at::Tensor numbers = in_blocks(codes.to(at::kFloat), scales);
  const at::Tensor scale = scales.unsqueeze(2);
  return out_of_blocks(codes.scalar_type() == at::kChar
                           ? numbers.div(numbers.abs().neg_().add_(254)).mul_(scale)
                           : numbers.mul(scale).square_(),
                       codes);
}

void encode(const at::Tensor& values, const at::Tensor& codes, const at::Tensor& scales,
            const at::Tensor& noise) {
  const bool are_means = codes.scalar_type() == at::kChar;
  const at::Tensor blocks = in_blocks(values.to(codes.device(), at::kFloat), scales);
  const at::Tensor largest = blocks.abs().amax(2);
  scales.copy_(are_means ? largest : largest.sqrt().div_(255));
  const at::Tensor scale = scales.clamp_min(FLT_MIN).unsqueeze(2);
  const at::Tensor steps = are_means ? blocks.div(blocks.abs().add_(scale)).mul_(254).add_(128)
                                     : blocks.sqrt().mul_(scale.reciprocal());
  if (noise.defined()) {
    steps.add_(
        in_blocks(noise.bitwise_right_shift(20).to(at::kFloat).add_(0.5).div_(4096), scales));
  } else {
    steps.add_(0.5);
  }
  steps.nan_to_num_(0).floor_().clamp_max_(255);
  codes.copy_(out_of_blocks(
      are_means ? steps.clamp_min_(1).sub_(128) : steps.maximum(blocks.gt(0).to(at::kFloat)),
      codes));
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
