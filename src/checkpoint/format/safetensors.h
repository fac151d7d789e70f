#pragma once

// A safetensors file is the length of a header in 8 bytes, the header in JSON, and tensors' bytes.

#include "checkpoint/format/tensor_type.h"

#include <map>
#include <set>
#include <span>

namespace shardine::detail {

inline constexpr int64_t kLengthBytes = 8;
/// The limit of the safetensors package.
inline constexpr int64_t kLongestHeader = 100'000'000;
inline constexpr size_t kMostTensors = 1'000'000;
inline constexpr const char* kConvertPickle =
    "Pass that file to Python's shardine.load_pretrained, or convert it with torch.load and "
    "safetensors.torch.save_model";

struct FileEntry {
  TensorType type;
  int64_t offset;  ///< from the start of the file
};
using FileEntries = std::map<std::string, FileEntry>;

void check_tensor_count(size_t count);

/// Where the header of a file ends, from the file's first bytes.
int64_t header_end(std::string_view start, int64_t file_size);

/// Throws a `Fault` unless the tensors fill the rest of the file with no hole or overlap. `header`
/// is the file up to `header_end`.
FileEntries parse_header(std::string_view header, int64_t file_size);

struct NamedType {
  std::string name;
  TensorType type;
};

struct FileLayout {
  std::string header;
  std::vector<int64_t> offsets;  ///< of each tensor, from the start of the file
  int64_t size;
};

/// Lays out tensors in a new file, each aligned. `metadata` maps strings to strings.
FileLayout lay_out_file(std::span<const NamedType> tensors, Json metadata);

/// Throws a `Fault` for a name that could lead out of its folder.
void check_file_name(const std::string& name);

/// Hugging Face's index: the files that it names.
std::set<std::string> parse_index(std::string_view text);

}  // namespace shardine::detail
