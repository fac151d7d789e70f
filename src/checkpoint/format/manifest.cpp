#include "checkpoint/format/manifest.h"

#include "checkpoint/format/crc.h"
#include "checkpoint/format/safetensors.h"
#include "checkpoint/format/values.h"

#include <charconv>
#include <set>

namespace shardine::detail {
namespace {

/// The manifest's checksum comes first, and covers what follows it.
constexpr std::string_view kChecksumStart = R"({"checksum":")";

void check_version(const Json& json) {
  if (string_at(json, "format") != kFormatName) {
    throw Fault("it is not the manifest of a Shardine checkpoint");
  }
  if (const int64_t version = count_at(json, "version"); version < 1 || version > kFormatVersion) {
    throw Fault("it has format version ", version, ", and this release reads versions 1 to ",
                kFormatVersion, version > kFormatVersion ? ". Upgrade Shardine to open it" : "");
  }
}

void check_own_checksum(std::string_view text) {
  const std::string compact = without_spaces(text);
  const size_t covered = kChecksumStart.size() + kCrcDigits;
  if (compact.size() < covered ||
      !compact.starts_with(std::string(kChecksumStart) +
                           crc_text(crc32c(std::string_view(compact).substr(covered))))) {
    throw Fault("its checksum does not match its text, so it is damaged");
  }
}

std::vector<int64_t> counts_in(const Json& list, size_t size) {
  if (!list.is_array() || list.size() != size) {
    throw Fault("a piece does not have the dimensions of its tensor");
  }
  std::vector<int64_t> counts;
  for (const Json& count : list) {
    counts.push_back(count_of(count, "pieces"));
  }
  return counts;
}

Piece piece_from(const Json& json, const TensorType& type) {
  if (!json.is_array() || json.size() != 4 || !json[3].is_string()) {
    throw Fault("a piece is not [file, start, size, checksums]");
  }
  Piece piece{static_cast<size_t>(count_of(json[0], "pieces")), {}, json[3].get<std::string>()};
  if (json[1].is_array()) {
    piece.box = {counts_in(json[1], type.shape.size()), counts_in(json[2], type.shape.size())};
    return piece;
  }
  const Range rows{count_of(json[1], "pieces"), count_of(json[2], "pieces")};
  if (type.shape.empty() && (rows.begin != 0 || rows.size != 1)) {
    throw Fault("its pieces do not follow each other");
  }
  piece.box = Box::all_of(type.shape).with_rows(rows);
  return piece;
}

Json json_of(const Piece& piece, const TensorType& type) {
  const Range rows = piece.box.rows();
  return piece.box == Box::all_of(type.shape).with_rows(rows)
             ? Json{piece.file, rows.begin, rows.size, piece.checksums}
             : Json{piece.file, piece.box.offsets, piece.box.sizes, piece.checksums};
}

/// Throws unless the pieces are a grid that covers the tensor once.
void check_cover(const StoredTensor& tensor) {
  const std::vector<Piece>& pieces = tensor.pieces;
  if (pieces.empty() && tensor.type.bytes() > 0) {
    throw Fault("its pieces hold 0 of its ", tensor.type.rows(), " rows");
  }
  size_t cells = 1;
  for (size_t dim = 0; !pieces.empty() && dim < tensor.type.shape.size(); ++dim) {
    std::set<std::pair<int64_t, int64_t>> ranges;
    for (const Piece& piece : pieces) {
      ranges.emplace(piece.box.offsets[dim], piece.box.sizes[dim]);
    }
    const int64_t all = tensor.type.shape[dim];
    int64_t end = 0;
    for (const auto& [begin, size] : ranges) {
      if (begin != end || size == 0 || size > all - end) {
        throw Fault("its pieces do not follow each other");
      }
      end += size;
    }
    if (end != all) {
      throw Fault("its pieces hold ", end, " of its ", all, dim == 0 ? " rows" : " columns");
    }
    cells = std::min(cells * ranges.size(), pieces.size() + 1);
  }
  if (!pieces.empty() &&
      (cells != pieces.size() ||
       std::ranges::adjacent_find(pieces, std::greater_equal(), &Piece::box) != pieces.end())) {
    throw Fault("its pieces do not follow each other");
  }
}

StoredTensor tensor_from(const Json& json, size_t files) {
  StoredTensor tensor{TensorType::from(json)};
  tensor.is_marked_sharded = json.value("sharded", Json()) == Json(true);
  std::set<size_t> used;
  for (const Json& each : array_at(json, "pieces")) {
    const Piece& piece = tensor.pieces.emplace_back(piece_from(each, tensor.type));
    if (piece.file >= files || !used.insert(piece.file).second) {
      throw Fault("a piece names a wrong file");
    }
  }
  check_cover(tensor);
  for (const Piece& piece : tensor.pieces) {
    const int64_t blocks =
        ((tensor.type.with_shape(piece.box.sizes).bytes() - 1) / kBlockBytes) + 1;
    if (piece.checksums.size() != blocks * kCrcDigits) {
      throw Fault("a piece has the wrong number of checksums");
    }
  }
  return tensor;
}

Json checked_value(const Json& value, const Manifest& manifest) {
  each_tensor_in(value, [&](const Json& key) {
    if (!key.is_string() || !manifest.tensors.contains(key.get_ref<const std::string&>())) {
      throw Fault("it refers to a tensor that is not listed");
    }
  });
  return value;
}

StoredItem item_from(const Json& json, const Manifest& manifest) {
  if (!json.contains("value")) {
    throw Fault("'value' is missing");
  }
  StoredItem item{string_at(json, "kind"), string_at(json, "type"),
                  checked_value(json["value"], manifest)};
  for (const auto& own : object_at(json, "ranks").items()) {
    const std::string& digits = own.key();
    int rank = 0;
    std::from_chars(digits.data(), digits.data() + digits.size(), rank);
    if (rank < 1 || rank >= manifest.world_size) {
      throw Fault(in_quotes(digits), " is not a rank");
    }
    item.rank_values[rank] = checked_value(own.value(), manifest);
  }
  const Json& attachments = object_at(json, "attachments");
  for (const auto& attachment : attachments.items()) {
    const std::string& name = attachment.key();
    check_file_name(name);
    if (name.find('/') != std::string::npos || !name.ends_with("config.json")) {
      throw Fault("the attachment ", in_quotes(name), " is not a configuration");
    }
    item.attachments[name] = string_at(attachments, name.c_str());
  }
  return item;
}

void each_named(const Json& object, const char* what, const auto& visit) {
  for (const auto& item : object.items()) {
    try {
      visit(item.key(), item.value());
    } catch (const Fault& fault) {
      throw Fault(what, " ", in_quotes(item.key()), ": ", fault.what());
    }
  }
}

}  // namespace

std::string without_rank(const std::string& key) {
  constexpr std::string_view kRank = "@rank";
  const std::string_view stem(key.data(), key.find_last_not_of("0123456789") + 1);
  return stem.ends_with(kRank) ? key.substr(0, stem.size() - kRank.size()) : key;
}

const std::pair<const std::string, StoredTensor>* Manifest::later_copy_of(
    const std::string& key) const {
  const auto next = tensors.lower_bound(key + suffix_of_rank(0));
  return next != tensors.end() && without_rank(next->first) == key ? &*next : nullptr;
}

Manifest Manifest::parse(std::string_view text) {
  const Json json = parse_json(text);
  check_version(json);
  check_own_checksum(text);
  Manifest manifest{.version = count_at(json, "version"), .saved_at = count_at(json, "saved_at")};
  for (const Json& file : array_at(json, "files")) {
    manifest.files.push_back(
        {string_at(file, "name"), count_at(file, "size"), string_at(file, "header_checksum")});
    check_file_name(manifest.files.back().name);
    if (manifest.files.back().header_checksum.size() != kCrcDigits) {
      throw Fault("a file has no checksum for its header");
    }
  }
  if (manifest.files.empty() || count_at(json, "world_size") != std::ssize(manifest.files)) {
    throw Fault("it does not list one file for each rank");
  }
  manifest.world_size = static_cast<int>(manifest.files.size());
  each_named(object_at(json, "tensors"), "tensor", [&](const std::string& key, const Json& tensor) {
    manifest.tensors.emplace_hint(manifest.tensors.end(), key,
                                  tensor_from(tensor, manifest.files.size()));
  });
  each_named(object_at(json, "items"), "item", [&](const std::string& name, const Json& item) {
    manifest.items.emplace(name, item_from(item, manifest));
  });
  return manifest;
}

std::string Manifest::text() const {
  Json json = {{"format", kFormatName}, {"version", kFormatVersion}, {"world_size", world_size},
               {"saved_at", saved_at},  {"tensors", Json::object()}, {"items", Json::object()}};
  for (const StoredFile& file : files) {
    json["files"].push_back(
        {{"name", file.name}, {"size", file.size}, {"header_checksum", file.header_checksum}});
  }
  for (const auto& [key, tensor] : tensors) {
    Json& pieces = (json["tensors"][key] = tensor.type.json())["pieces"] = Json::array();
    for (const Piece& piece : tensor.pieces) {
      pieces.push_back(json_of(piece, tensor.type));
    }
    if (tensor.is_marked_sharded) {
      json["tensors"][key]["sharded"] = true;
    }
  }
  for (const auto& [name, item] : items) {
    Json& entry = json["items"][name] = {{"kind", item.kind},
                                         {"type", item.type},
                                         {"value", item.value},
                                         {"ranks", Json::object()},
                                         {"attachments", item.attachments}};
    for (const auto& [rank, value] : item.rank_values) {
      entry["ranks"][std::to_string(rank)] = value;
    }
  }
  const std::string covered = "\"," + json_text(json).substr(1);
  return std::string(kChecksumStart) + crc_text(crc32c(covered)) + covered + "\n";
}

}  // namespace shardine::detail
