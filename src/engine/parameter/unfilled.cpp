#include "engine/parameter/unfilled.h"

#include "base/text.h"
#include "device/memory.h"

#include <shardine/error.h>

#include <limits>

namespace shardine::detail {
namespace {

/// No bool, and no likely count or index.
constexpr int kUnfilledByte = 0xA5;

bool has_nan_value(const at::Tensor& tensor) {
  return tensor.is_floating_point() || tensor.is_complex();
}

bool can_be_marked(const at::Tensor& tensor) {
  return !tensor.is_meta() && tensor.layout() == at::kStrided && tensor.numel() > 0 &&
         (has_nan_value(tensor) || tensor.is_non_overlapping_and_dense());
}

}  // namespace

void mark_unfilled(const at::Tensor& tensor) {
  const PlainTensorScope plain;
  if (can_be_marked(tensor) && has_nan_value(tensor)) {
    tensor.variable_data().fill_(std::numeric_limits<double>::quiet_NaN());
  } else if (can_be_marked(tensor)) {
    bytes_of(tensor).fill_(kUnfilledByte);
  }
}

bool is_unfilled(const at::Tensor& tensor) {
  const PlainTensorScope plain;
  return can_be_marked(tensor) && (has_nan_value(tensor) ? tensor.ne(tensor).any()
                                                         : bytes_of(tensor).eq(kUnfilledByte).all())
                                      .item<bool>();
}

void refuse_unfilled(const std::string& what) {
  throw Error(error_text("forward", what, " was built on the meta device and never filled, or not ",
                         "all of it, or a builder has left it empty(). Initialize or load it "
                         "before the first forward."));
}

}  // namespace shardine::detail
