#pragma once

#include "checkpoint/files.h"
#include "checkpoint/manifest.h"
#include "checkpoint/safetensors.h"
#include "comm/cut.h"

#include <ATen/core/Tensor.h>

#include <functional>

namespace shardine::detail {

/// Told how many bytes are done, of how many. It may throw to stop the work.
using OnBytes = std::function<void(int64_t done, int64_t total)>;

/// A safetensors file up to its data.
std::string read_header(const File& file);

/// Files to read tensors from: a checkpoint, or pretrained weights. It throws `Fault`s.
class Source {
 public:
  struct Request {
    std::string key;
    Range rows;
  };

  /// The item that holds pretrained weights.
  static constexpr const char* kWeights = "model";

  /// The folder that holds the checkpoint of `path`.
  static Path folder_of(const Path& path);
  static Source of_checkpoint(const Path& path);
  /// With a manifest that has been read already.
  static Source of_checkpoint(const Path& folder, std::string_view manifest);
  /// A safetensors file, an index of several, or a folder with either.
  static Source of_weights(const Path& path);

  // It points into its own manifest, so it can move but not be copied.
  Source(Source&&) noexcept = default;
  Source& operator=(Source&&) noexcept = default;

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  [[nodiscard]] const TensorType& type_of(const std::string& key) const;

  /// Checks the size and the header of every `step`th file from `first` on.
  void check_files(size_t first = 0, size_t step = 1);
  /// New tensors in host memory. All headers are checked before any is made.
  [[nodiscard]] std::vector<at::Tensor> read(const std::vector<Request>& requests);
  /// Reads and checks all of one file, in little memory. `advance` gets the bytes of each step.
  void verify_file(size_t file, const std::function<void(int64_t)>& advance);

 private:
  using Tensor = std::pair<const std::string, StoredTensor>;
  /// Bytes of one block of a piece, and where they go.
  struct Segment {
    const Tensor* tensor;
    const Piece* piece;
    Range bytes;  ///< within the piece
    char* target;
  };

  Source(Path path, Path folder, Manifest manifest);
  [[nodiscard]] File open(size_t file) const;
  void check_file(size_t file);
  void read_segment(const File& file, const Segment& segment) const;

  Path path_;
  Path folder_;  ///< empty if the user named the one file
  Manifest manifest_;
  /// By file: what the manifest says it holds, and, once it is checked, where.
  std::vector<std::vector<std::pair<const Tensor*, const Piece*>>> contents_;
  std::vector<bool> is_checked_;
  std::map<const Piece*, int64_t> offsets_;
};

}  // namespace shardine::detail
