#pragma once

#include "checkpoint/format/safetensors.h"
#include "checkpoint/weights/folder_writer.h"

namespace shardine::detail {

/// Writes weights in Hugging Face's layout, a few rows at a time. The folder's earlier weights stay
/// until `finish`, and its other files for good. Without a `stem`, the attachments say how the
/// names of the files start.
class WeightsWriter {
 public:
  WeightsWriter(const Path& folder, const std::vector<NamedType>& tensors, int64_t max_file_bytes,
                std::map<std::string, std::string> attachments, const std::string& stem = {});

  /// The indices of the tensors, in the order in which their bytes must come.
  static std::vector<size_t> order_of(const std::vector<NamedType>& tensors,
                                      int64_t max_file_bytes);

  /// The next bytes, which are all of one tensor.
  void append(std::string_view bytes);
  void finish();

 private:
  struct Output {
    std::string name;
    FileLayout layout;
  };

  /// Ends the open file, and starts the next.
  void start_next_file();

  std::map<std::string, std::string> attachments_;
  std::string stem_;
  std::vector<Output> outputs_;
  std::string index_;
  std::optional<FolderWriter> folder_;
  std::unique_ptr<Store::Writer> file_;
  size_t started_ = 0;
  int64_t bytes_left_ = 0;  ///< in the open file
};

}  // namespace shardine::detail
