#include "checkpoint/format/safetensors.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include "checkpoint/format/archive.h"

namespace shardine::detail {
namespace {

constexpr const char* kMetadataKey = "__metadata__";

/// Before any JSON is built. `others` is how many members of its widest object are no tensors.
void check_tensors_in(std::string_view json, size_t others) {
  const size_t widest = measure_json(json).widest_object;
  check_tensor_count(widest - std::min(widest, others));
}

void check_header_length(uint64_t length) {
  if (length > kLongestHeader) {
    throw Fault("its header would have ", length, " bytes, more than the limit of ",
                kLongestHeader);
  }
}

/// Tells what a file is whose first bytes are no length of a header.
void check_other_formats(std::string_view start) {
  if (start.starts_with("version ")) {
    throw Fault("it is a Git LFS pointer, and not the weights");
  }
  if (start.starts_with(Archive::kMagic) || start.starts_with('\x80')) {
    throw Fault("it is a pickled file, as torch.save writes, of a kind that is not read here. ",
                kConvertPickle);
  }
  if (start.starts_with("GGUF")) {
    throw Fault("it is a GGUF file, and only safetensors files are read");
  }
}

FileEntry entry_from(const Json& json, int64_t data_begin, int64_t file_size) {
  const std::vector<int64_t> offsets = counts_at(json, "data_offsets");
  if (offsets.size() != 2 || offsets[1] < offsets[0]) {
    throw Fault("its offsets are not a start and an end");
  }
  const int64_t bytes = offsets[1] - offsets[0];
  const std::string& dtype = string_at(json, "dtype");
  TensorType type = dtype_named(dtype) || dtype.empty()
                        ? TensorType::from(json)
                        : TensorType{c10::ScalarType::Bits8, {bytes}, dtype};
  if (bytes != type.bytes()) {
    throw Fault("its offsets do not span the ", type.bytes(), " bytes of ", type.text());
  }
  if (offsets[1] > file_size - data_begin) {
    throw Fault("it ends past the end of the file, which is cut short");
  }
  return {.type = std::move(type), .offset = data_begin + offsets[0]};
}

void check_filled(const FileEntries& entries, int64_t begin, int64_t end) {
  std::vector<std::pair<int64_t, int64_t>> spans{{end, 0}};
  for (const auto& [name, entry] : entries) {
    spans.emplace_back(entry.offset, entry.type.bytes());
  }
  std::ranges::sort(spans);
  for (const auto& [offset, bytes] : spans) {
    if (offset != begin) {
      throw Fault(offset < begin ? "two tensors overlap" : "no tensor holds the data", " at byte ",
                  std::min(offset, begin));
    }
    begin += bytes;
  }
}

}  // namespace

void check_tensor_count(size_t count) {
  if (count > kMostTensors) {
    throw Fault("it has ", count, " tensors, more than the limit of ", kMostTensors);
  }
}

int64_t header_end(std::string_view start, int64_t file_size) {
  if (start.size() < kLengthBytes) {
    throw Fault("it is too short for a safetensors file");
  }
  uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length > kLongestHeader) {
    check_other_formats(start);
  }
  check_header_length(length);
  if (static_cast<int64_t>(length) > file_size - kLengthBytes) {
    throw Fault("its header ends past the end of the file, which is cut short");
  }
  return kLengthBytes + static_cast<int64_t>(length);
}

FileEntries parse_header(std::string_view header, int64_t file_size) {
  const std::string_view text = header.substr(kLengthBytes);
  check_tensors_in(text, text.find(kMetadataKey) == std::string_view::npos ? 0 : 1);
  Json json = parse_json(text);
  if (!json.is_object()) {
    throw Fault("its header is not a JSON object");
  }
  json.erase(kMetadataKey);
  check_tensor_count(json.size());
  FileEntries entries;
  for (const auto& item : json.items()) {
    try {
      entries.emplace_hint(entries.end(), item.key(),
                           entry_from(item.value(), std::ssize(header), file_size));
    } catch (const Fault& fault) {
      throw Fault("tensor ", in_quotes(item.key()), ": ", fault.what());
    }
  }
  check_filled(entries, std::ssize(header), file_size);
  return entries;
}

FileLayout lay_out_file(std::span<const NamedType> tensors, Json metadata) {
  check_tensor_count(tensors.size());
  // With the widest elements first, each tensor is aligned and no padding is needed.
  std::vector<size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t i) { return c10::elementSize(tensors[i].type.dtype); });
  FileLayout layout{.header = {}, .offsets = std::vector<int64_t>(tensors.size()), .size = 0};
  Json json = {{kMetadataKey, std::move(metadata)}};
  for (const size_t i : order) {
    const auto& [name, type] = tensors[i];
    if (json.contains(name)) {
      throw Fault("the name ", in_quotes(name), " is taken");
    }
    Json& entry = json[name] = type.in_file().json();
    entry["data_offsets"] = {layout.size, layout.size + type.bytes()};
    layout.offsets[i] = layout.size;
    layout.size += type.bytes();
  }
  std::string text = json_text(json);
  text.append((kLengthBytes - (text.size() % kLengthBytes)) % kLengthBytes, ' ');
  const uint64_t length = text.size();
  check_header_length(length);
  layout.header = std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
  for (int64_t& offset : layout.offsets) {
    offset += std::ssize(layout.header);
  }
  layout.size += std::ssize(layout.header);
  return layout;
}

void check_file_name(const std::string& name) {
  if (name.empty() || name[0] == '/' || ("/" + name + "/").find("/../") != std::string::npos ||
      std::ranges::any_of(name, [](unsigned char character) { return character < ' '; })) {
    throw Fault("the file name ", in_quotes(name), " does not stay inside the folder");
  }
}

std::set<std::string> parse_index(std::string_view text) {
  check_tensors_in(text, 0);
  const Json json = parse_json(text);
  std::set<std::string> files;
  for (const auto& item : object_at(json, "weight_map").items()) {
    if (!item.value().is_string()) {
      throw Fault("the file of ", in_quotes(item.key()), " is not a string");
    }
    check_file_name(*files.insert(item.value().get<std::string>()).first);
  }
  return files;
}

}  // namespace shardine::detail
