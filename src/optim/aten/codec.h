#pragma once

// Note [Small state] on tensors: for loads, and for a step that has no one-pass kernel.

#include "optim/codec.h"

#include <ATen/core/Tensor.h>

namespace shardine::detail {

/// In fp32. int8 codes are of `codec::Means`, and uint8 codes of `codec::Squares`.
at::Tensor decoded(const at::Tensor& codes, const at::Tensor& scales);

/// Fills the codes and their scales. Without `noise` it rounds to the nearest.
void encode(const at::Tensor& values, const at::Tensor& codes, const at::Tensor& scales,
            const at::Tensor& noise = {});

/// `codec::noise` for each element of a tensor like this one, as int64.
at::Tensor noise_like(const at::Tensor& like, const codec::Coding& coding, size_t operand);

/// `codec::round_to_bfloat16`.
at::Tensor rounded_to_bfloat16(const at::Tensor& values, const at::Tensor& noise);

}  // namespace shardine::detail
