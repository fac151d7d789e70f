#include "checkpoint/weights/weights_files.h"

#include "checkpoint/format/crc.h"
#include "checkpoint/reading/source.h"
#include "checkpoint/store/commit.h"

#include <algorithm>
#include <array>

namespace shardine::detail {
namespace {

constexpr std::array kUsualEndings{".safetensors", ".safetensors.index.json"};

/// As in `from_pretrained`, a tensor replaces that of an earlier file with the same key.
void add_weights(Manifest& manifest, const Store::Reader& file, const std::string& name) {
  const std::string header = read_header(file);
  for (const auto& [key, entry] :
       about(file.path(), [&] { return parse_header(header, file.size()); })) {
    StoredTensor& tensor = manifest.tensors[key] = {entry.type};
    if (entry.type.bytes() > 0) {
      tensor.pieces.push_back({manifest.files.size(), Box::all_of(entry.type.shape), ""});
    }
  }
  manifest.files.push_back({name, file.size(), crc_text(crc32c(header))});
}

/// As in `from_pretrained`, the index says which files count, and they say what they hold.
Manifest manifest_of_index(const Path& index) {
  const std::string text = read_text(index, kLongestHeader);
  Manifest manifest;
  for (const std::string& name : about(index, [&] { return parse_index(text); })) {
    add_weights(manifest, *store_of(index).open_existing(index.parent_path() / name), name);
    about(index, [&] { check_tensor_count(manifest.tensors.size()); });
  }
  return manifest;
}

/// Such as model.fp16.safetensors, or model.safetensors.index.fp16.json.
bool is_variant(const std::string& name) {
  const bool has_stem =
      name.starts_with("model.") || name.starts_with(c10::str(kDiffusersStem, "."));
  const bool is_part = name.find("-of-") != std::string::npos;
  return has_stem &&
         ((name.ends_with(".safetensors") && !is_part) ||
          (name.find(".safetensors.index.") != std::string::npos && name.ends_with(".json")));
}

/// For a folder that has none of the usual names: its only variant.
Path variant_in(const Path& folder) {
  const std::vector<std::string> names = store_of(folder).names_in(folder);
  if (std::ranges::count_if(names, is_variant) == 1) {
    return folder / *std::ranges::find_if(names, is_variant);
  }
  if (has_checkpoint(folder)) {
    throw Fault(folder.string(), " is a checkpoint. Use load");
  }
  std::string others;
  std::string pickled;
  for (const std::string& name : names) {
    const Path extension = Path(name).extension();
    if ((extension == ".safetensors" || is_variant(name)) && others.size() < 300) {
      others += (others.empty() ? "" : ", ") + in_quotes(name);
    } else if (extension == ".bin" || extension == ".pt" || extension == ".pth" ||
               extension == ".ckpt") {
      pickled = pickled.empty() ? in_quotes(name) : pickled;
    }
  }
  std::string advice;
  if (std::ranges::count(names, "adapter_model.safetensors") > 0) {
    advice =
        ". It holds an adapter: load the base model's weights, and then this into a PEFT model";
  } else if (!others.empty()) {
    advice = ". Pass the file to load: it has " + others;
  } else if (!pickled.empty()) {
    advice = c10::str(". Its ", pickled, " is a pickled file. ", kConvertPickle);
  }
  throw Fault(folder.string(), " has neither model", kUsualEndings[0], " nor model",
              kUsualEndings[1], advice);
}

}  // namespace

std::optional<Path> find_weights(const Path& folder) {
  for (const char* stem : {"model", kDiffusersStem}) {
    for (const char* ending : kUsualEndings) {
      Path file = folder / c10::str(stem, ending);
      // While an export is switched, a name that only the other version has is a link to nothing.
      if (std::error_code ignored;
          is_url(folder) ? path_exists(file) : std::filesystem::exists(file, ignored)) {
        return file;
      }
    }
  }
  return std::nullopt;
}

WeightsFiles read_weights_files(const Path& path) {
  Path file = path;
  if (is_folder(path)) {
    const std::optional<Path> usual = find_weights(path);
    file = usual ? *usual : variant_in(path);
  }
  if (file.extension() == ".json") {
    const Path index = is_url(file) ? file : Path(".") / file;
    return {file, index.parent_path(), manifest_of_index(index)};
  }
  Manifest manifest;
  add_weights(manifest, *store_of(file).open_existing(file), file);
  return {file, Path(), std::move(manifest)};
}

std::map<std::string, std::string> keys_by_name(const Manifest& manifest, const Rename& rename) {
  std::map<std::string, std::string> keys;
  for (const auto& [key, tensor] : manifest.tensors) {
    if (const std::optional<std::string> name = rename(key)) {
      if (const auto [other, is_new] = keys.emplace(*name, key); !is_new) {
        throw Fault("two of its tensors would both be ", in_quotes(*name), ": ",
                    in_quotes(other->second), " and ", in_quotes(key));
      }
    }
  }
  return keys;
}

}  // namespace shardine::detail
