#pragma once

// The zip files that `torch.save` and `torch.export.save` write. All of it throws `Fault`s.

#include "checkpoint/format/json.h"

#include <ATen/core/Tensor.h>

#include <memory>

namespace caffe2::serialize {
class PyTorchStreamReader;
}  // namespace caffe2::serialize

namespace shardine::detail {

/// A tensor within a record, as a file describes it.
struct StoredView {
  c10::ScalarType dtype = c10::kFloat;
  std::vector<int64_t> sizes = {};
  std::vector<int64_t> strides = {};
  int64_t offset = 0;

  /// Throws unless its shape is within the limits. Returns how many bytes its record must have.
  [[nodiscard]] int64_t checked_bytes() const;
  auto operator<=>(const StoredView&) const = default;
};

/// torch's reader finds the records, and they stay where they are. So of a mapped file, a rank
/// reads only what it uses.
class Archive {
 public:
  static constexpr std::string_view kMagic = "PK\x03\x04";

  explicit Archive(c10::Storage file);

  [[nodiscard]] bool has(const std::string& name) const;
  /// Valid as long as the archive.
  [[nodiscard]] std::string_view record(const std::string& name) const;
  /// It keeps the file's memory alive.
  [[nodiscard]] at::Tensor tensor(const std::string& name, const StoredView& view) const;

 private:
  c10::Storage file_;
  std::string_view bytes_;
  std::shared_ptr<caffe2::serialize::PyTorchStreamReader> reader_;
};

}  // namespace shardine::detail
