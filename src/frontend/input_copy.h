#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace shardine::detail {

/// An argument of a unit and the copy that the unit got in its place, cast or moved.
class InputCopy {
 public:
  /// The copy must be no inference tensor, which has no version.
  InputCopy(at::Tensor original, at::Tensor copy);

  /// Makes in the original the edits that the unit has made in the copy, with their graph.
  /// Elements that it has left alone keep their precision.
  void write_back() const;

 private:
  at::Tensor original_;
  at::Tensor copy_;
  int64_t version_;
  const void* node_;
  /// For writes through `.data`. The host does not wait for an accelerator's.
  std::optional<int64_t> checksum_;
};

}  // namespace shardine::detail
