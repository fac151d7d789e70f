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

StoredTensor tensor_from(const Json& json, size_t files) {
  StoredTensor tensor{TensorType::from(json)};
  const int64_t rows = tensor.type.bytes() == 0 ? 0 : tensor.type.rows();
  int64_t next_row = 0;
  std::set<size_t> used;
  for (const Json& row : array_at(json, "pieces")) {
    if (!row.is_array() || row.size() != 4 || !row[3].is_string()) {
      throw Fault("a piece is not [file, first row, rows, checksums]");
    }
    const Piece& piece = tensor.pieces.emplace_back(
        Piece{static_cast<size_t>(count_of(row[0], "pieces")), count_of(row[1], "pieces"),
              count_of(row[2], "pieces"), row[3].get<std::string>()});
    if (piece.file >= files || !used.insert(piece.file).second) {
      throw Fault("a piece names a wrong file");
    }
    if (piece.first_row != next_row || piece.rows == 0 || piece.rows > rows - next_row) {
      throw Fault("its pieces do not follow each other");
    }
    const int64_t blocks = (((piece.rows * tensor.type.row_bytes()) - 1) / kBlockBytes) + 1;
    if (piece.checksums.size() != blocks * kCrcDigits) {
      throw Fault("a piece has the wrong number of checksums");
    }
    next_row += piece.rows;
  }
  if (next_row != rows) {
    throw Fault("its pieces hold ", next_row, " of its ", rows, " rows");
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
      pieces.push_back({piece.file, piece.first_row, piece.rows, piece.checksums});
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
