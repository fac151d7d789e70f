#include "checkpoint/weights/pickled_weights.h"

#include "checkpoint/format/pickle.h"
#include "checkpoint/item.h"
#include "checkpoint/weights/weights_files.h"
#include "device/memory.h"

namespace shardine::detail {
namespace {

constexpr std::string_view kPickledIndex = ".bin.index.json";

std::optional<Path> find_pickled(const Path& path) {
  if (is_folder(path)) {
    for (const char* stem : {"pytorch_model", kDiffusersStem}) {
      for (const std::string_view ending : {std::string_view(".bin"), kPickledIndex}) {
        if (const Path file = path / c10::str(stem, ending); path_exists(file)) {
          return find_weights(path) ? std::nullopt : std::optional(file);
        }
      }
    }
    return std::nullopt;
  }
  // A safetensors file may start with any bytes, but its ninth opens a JSON object.
  const std::optional<File> file = File::open_if_there(path);
  const std::string start =
      file && file->size() > kLengthBytes ? file->read(0, kLengthBytes + 1) : "";
  const bool is_zip = start.starts_with(Archive::kMagic) && !start.ends_with('{');
  return is_zip || (file && path.string().ends_with(kPickledIndex)) ? std::optional(path)
                                                                    : std::nullopt;
}

void add_pickled(const Path& path, std::map<std::string, at::Tensor>& tensors) {
  const c10::Storage bytes = File::open(path).map();
  about(path, [&] {
    const Archive archive(bytes);
    if (archive.has("archive_format")) {
      throw Fault("it is a program of torch.export. Use load_exported");
    }
    for (const auto& [key, tensor] : parse_state_dict(archive.record("data.pkl"))) {
      tensors[key] = archive.tensor(tensor.record, tensor.view);
    }
    check_tensor_count(tensors.size());
  });
}

}  // namespace

std::optional<Source> open_pickled_weights(const Path& path) {
  const std::optional<Path> found =
      is_url(expanded(path)) ? std::nullopt : find_pickled(expanded(path));
  if (!found) {
    return std::nullopt;
  }
  std::map<std::string, at::Tensor> tensors;
  if (found->string().ends_with(kPickledIndex)) {
    const std::string index = read_text(*found, kLongestHeader);
    for (const std::string& name : about(*found, [&] { return parse_index(index); })) {
      add_pickled(found->parent_path() / name, tensors);
    }
  } else {
    add_pickled(*found, tensors);
  }
  Manifest manifest;
  for (const auto& [key, tensor] : tensors) {
    manifest.tensors[key] = {full_type(tensor)};
  }
  return Source(*found, std::move(manifest),
                [tensors = std::move(tensors)](const std::vector<Source::Request>& requests) {
                  const PlainTensorScope plain;
                  std::vector<at::Tensor> boxes;
                  boxes.reserve(requests.size());
                  for (const auto& [key, box] : requests) {
                    boxes.push_back(box.of(tensors.at(key)).clone(at::MemoryFormat::Contiguous));
                  }
                  return boxes;
                });
}

}  // namespace shardine::detail
