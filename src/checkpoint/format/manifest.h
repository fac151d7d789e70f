#pragma once

// What a checkpoint holds, and where. docs/checkpoint-format.md specifies it.

#include "checkpoint/format/tensor_type.h"
#include "sharding/box.h"

#include <map>

namespace shardine::detail {

inline constexpr int kFormatVersion = 2;
inline constexpr std::string_view kFormatName = "shardine-checkpoint";
inline constexpr int64_t kLongestManifest = 1'000'000'000;
/// Each block of a piece has a checksum, so that a rank can check some rows without reading all.
inline constexpr int64_t kBlockBytes = int64_t{4} << 20;

/// A box of a tensor, which one file holds under the tensor's key.
struct Piece {
  size_t file;
  Box box;
  std::string checksums;  ///< one after the other; pretrained weights have none

  static auto fields(auto& self) { return std::tie(self.file, self.box, self.checksums); }
};

struct StoredTensor {
  TensorType type;
  std::vector<Piece> pieces = {};  ///< a grid, row by row; none if the tensor has no element
  /// For a later copy: it is of a sharded model, even if its mesh had one rank.
  bool is_marked_sharded = false;

  [[nodiscard]] bool was_sharded() const { return is_marked_sharded || pieces.size() > 1; }

  static auto fields(auto& self) {
    return std::tie(self.type, self.pieces, self.is_marked_sharded);
  }
};

struct StoredFile {
  std::string name;
  int64_t size;
  std::string header_checksum;

  static auto fields(auto& self) { return std::tie(self.name, self.size, self.header_checksum); }
};

/// One entry of the program's state. See Note [Values] in values.h.
struct StoredItem {
  std::string kind;
  std::string type;                      ///< the name of its class
  Json value;                            ///< rank 0's
  std::map<int, Json> rank_values = {};  ///< of the ranks that have another
  /// Small text files that go with a model when it is exported, by name.
  std::map<std::string, std::string> attachments = {};
};

struct Manifest {
  int64_t version = kFormatVersion;
  int world_size = 1;
  int64_t saved_at = 0;  ///< in microseconds since 1970
  std::vector<StoredFile> files = {};
  std::map<std::string, StoredTensor> tensors = {};
  std::map<std::string, StoredItem> items = {};

  /// Throws a `Fault` unless it is complete, and agrees with itself.
  static Manifest parse(std::string_view text);
  [[nodiscard]] std::string text() const;
  /// A copy that differs from the first one, which has this key. Null if there is none.
  [[nodiscard]] const std::pair<const std::string, StoredTensor>* later_copy_of(
      const std::string& key) const;
};

/// What follows the key of a rank's own copy of a tensor.
inline std::string suffix_of_rank(int rank) { return "@rank" + std::to_string(rank); }
/// The key of the first copy.
std::string without_rank(const std::string& key);

}  // namespace shardine::detail
