#include "checkpoint/weights_files.h"

#include "checkpoint/commit.h"
#include "checkpoint/crc.h"
#include "checkpoint/item.h"
#include "checkpoint/source.h"
#include "checkpoint/values.h"

#include <algorithm>
#include <array>

namespace shardine::detail {
namespace {

constexpr std::array kWeightNames{"model.safetensors", "model.safetensors.index.json",
                                  "diffusion_pytorch_model.safetensors",
                                  "diffusion_pytorch_model.safetensors.index.json"};

/// Lists the tensors of a file that `is_wanted` takes.
void add_weights(Manifest& manifest, const File& file, const std::string& name,
                 const auto& is_wanted) {
  const std::string header = read_header(file);
  for (const auto& [key, entry] :
       about(file.path(), [&] { return parse_header(header, file.size()); })) {
    if (is_wanted(key)) {
      StoredTensor& tensor = manifest.tensors[key] = {entry.type};
      if (entry.type.bytes() > 0) {
        tensor.pieces.push_back({manifest.files.size(), 0, entry.type.rows(), ""});
      }
    }
  }
  manifest.files.push_back({name, file.size(), crc_text(crc32c(header))});
}

Manifest manifest_of_index(const Path& index) {
  const std::string text = read_text(index, kLongestHeader);
  const auto file_of = about(index, [&] { return parse_index(text); });
  std::map<std::string, std::vector<std::string>> keys_of;
  for (const auto& [key, name] : file_of) {
    keys_of[name].push_back(key);
  }
  Manifest manifest;
  for (const auto& file : keys_of) {
    add_weights(
        manifest, File::open(index.parent_path() / file.first), file.first,
        [&](const std::string& key) { return std::ranges::binary_search(file.second, key); });
    for (const std::string& key : file.second) {
      if (!manifest.tensors.contains(key)) {
        throw Fault((index.parent_path() / file.first).string(), " lacks ", in_quotes(key),
                    ", which the index says it holds");
      }
    }
  }
  return manifest;
}

}  // namespace

std::optional<Path> find_weights(const Path& folder) {
  for (const char* name : kWeightNames) {
    if (path_exists(folder / name)) {
      return folder / name;
    }
  }
  return std::nullopt;
}

WeightsFiles read_weights_files(const Path& path) {
  const std::optional<Path> file = is_folder(path) ? find_weights(path) : path;
  if (!file) {
    throw is_checkpoint(path)
        ? Fault(path.string(), " is a checkpoint. Use load")
        : Fault(path.string(), " has neither ", kWeightNames[0], " nor ", kWeightNames[1]);
  }
  const bool is_index = file->extension() == ".json";
  const Path whole = Path(".") / *file;
  Manifest manifest = is_index ? manifest_of_index(whole) : Manifest();
  if (!is_index) {
    add_weights(manifest, File::open(*file), *file, [](const std::string&) { return true; });
  }
  Json weights = Json::object();
  for (const auto& [key, tensor] : manifest.tensors) {
    weights[key] = {{kTensorTag, key}};
  }
  manifest.items[Source::kWeights] = {kinds::kModel, "", std::move(weights)};
  return {*file, is_index ? whole.parent_path() : Path(), std::move(manifest)};
}

}  // namespace shardine::detail
