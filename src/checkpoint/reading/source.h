#pragma once

#include "base/range.h"
#include "checkpoint/format/manifest.h"
#include "checkpoint/format/safetensors.h"
#include "checkpoint/progress.h"
#include "checkpoint/store/files.h"

#include <ATen/core/Tensor.h>

#include <functional>

namespace shardine::detail {

/// Told how many bytes are done, of how many. It may throw to stop the work.
using OnBytes = std::function<void(int64_t done, int64_t total)>;

/// A safetensors file up to its data.
std::string read_header(const Store::Reader& file);

/// Files to read tensors from: a checkpoint, or pretrained weights. opening.h makes one. It throws
/// `Fault`s.
class Source {
 public:
  struct Request {
    std::string key;
    Box box;
  };

  /// Reads boxes from files of another format, in which the manifest's tensors have no pieces.
  using ReadBoxes = std::function<std::vector<at::Tensor>(const std::vector<Request>&)>;

  Source(Path path, Manifest manifest, ReadBoxes read_boxes);
  /// `folders` are where to look for a file, in turn. `path` names all of it in errors.
  Source(Store& store, Path path, std::vector<Path> folders, Manifest manifest);

  // It points into its own manifest, so it can move but not be copied.
  Source(Source&&) noexcept = default;
  Source& operator=(Source&&) noexcept = default;

  [[nodiscard]] const Path& path() const { return path_; }
  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  [[nodiscard]] const TensorType& type_of(const std::string& key) const;

  /// Opens all files for good, unless they are too many, so that a save beside it cannot take them
  /// away. Returns whether it has.
  bool hold_files();
  /// Checks the size and the header of every `step`th file from `first` on.
  void check_files(size_t first = 0, size_t step = 1);
  /// New tensors in host memory. All headers are checked before any is made.
  [[nodiscard]] std::vector<at::Tensor> read(const std::vector<Request>& requests,
                                             bool shows_progress = false);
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

  using SegmentsByFile = std::map<size_t, std::vector<Segment>>;

  /// For these rows of the tensor, as far as the piece has them.
  static void add_segments(SegmentsByFile& segments, const Tensor& tensor, const Piece& piece,
                           Range rows, void* target);
  void read_segments(SegmentsByFile by_file, ByteProgress* progress = nullptr) const;
  /// With few requests, several at a time. The segments are sorted.
  void read_remotely(const Store::Reader& file, std::span<const Segment> segments,
                     ByteProgress* progress) const;
  /// What must be read of the file, to check the segment too.
  [[nodiscard]] Range extent_of(const Segment& segment) const;
  /// For a piece with other columns than `box`: copies what they share into `target`.
  void read_overlap(const Tensor& tensor, const Piece& piece, const Box& box,
                    const at::Tensor& target) const;
  [[nodiscard]] std::shared_ptr<const Store::Reader> open(size_t file) const;
  void check_file(size_t file);
  void read_segment(const Store::Reader& file, const Segment& segment) const;

  Store* store_;
  Path path_;
  std::vector<Path> folders_;
  Manifest manifest_;
  /// By file: what the manifest says it holds, and, once it is checked, where.
  std::vector<std::vector<std::pair<const Tensor*, const Piece*>>> contents_;
  std::vector<bool> is_checked_;
  std::vector<std::shared_ptr<const Store::Reader>> held_;
  std::map<const Piece*, int64_t> offsets_;
  ReadBoxes read_boxes_;
};

}  // namespace shardine::detail
