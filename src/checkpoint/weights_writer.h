#pragma once

#include "checkpoint/files.h"
#include "checkpoint/safetensors.h"

namespace shardine::detail {

struct WeightsLayout {
  /// Hugging Face's name for a model's files; that of a PEFT adapter's is "adapter_model".
  std::string stem = "model";
  int64_t max_file_bytes = 5'000'000'000;
};

/// Writes weights in Hugging Face's layout, a few rows at a time. The folder's earlier weights stay
/// until `finish`, and its other files for good.
class WeightsWriter {
 public:
  WeightsWriter(const Path& folder, std::vector<NamedType> tensors, WeightsLayout layout);
  WeightsWriter(const WeightsWriter&) = delete;
  WeightsWriter& operator=(const WeightsWriter&) = delete;
  ~WeightsWriter();

  /// In the order of the tensors.
  void write(size_t tensor, int64_t first_row, std::string_view bytes);
  void finish(const std::map<std::string, std::string>& attachments);

 private:
  struct Output {
    std::string name;
    std::string header;
  };

  void add_output(size_t begin, size_t end);
  /// Ends the open file, and makes the others up to this one.
  void move_to(size_t output);
  Path new_hidden_path(const std::string& name);
  [[nodiscard]] Json index() const;

  Path folder_;
  std::vector<NamedType> tensors_;
  WeightsLayout layout_;
  std::vector<Output> outputs_;
  std::vector<std::pair<size_t, int64_t>> places_;    ///< of each tensor: its file and offset
  std::vector<std::pair<Path, std::string>> hidden_;  ///< what is written, and its name to be
  std::optional<File> file_;
};

}  // namespace shardine::detail
