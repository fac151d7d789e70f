#include "checkpoint/weights/mapped_weights.h"

#include "checkpoint/pending_save.h"
#include "checkpoint/reading/opening.h"
#include "device/memory.h"

#include <ATen/ops/from_blob.h>

namespace shardine::detail {
namespace {

/// By key. Each tensor keeps the mapping alive.
MappedWeights map_weights_file(const Path& path) {
  const File file = File::open(path);
  const std::string header = read_header(file);
  const FileEntries entries = about(path, [&] { return parse_header(header, file.size()); });
  const c10::Storage mapping = file.map();
  const PlainTensorScope plain;
  MappedWeights tensors;
  for (const auto& [key, entry] : entries) {
    tensors[key] = at::from_blob(
        static_cast<char*>(mapping.mutable_data()) + entry.offset, entry.type.shape,
        [mapping](void*) {}, at::TensorOptions(entry.type.dtype));
  }
  return tensors;
}

MappedWeights map_weights(const Path& path, const Rename& rename) {
  const WeightsFiles files = read_weights_files(path);
  MappedWeights by_key;
  for (const StoredFile& file : files.manifest.files) {
    for (auto& [key, tensor] : map_weights_file(files.folder / file.name)) {
      by_key[key] = std::move(tensor);
    }
  }
  MappedWeights by_name;
  for (const auto& [name, key] :
       about(files.path, [&] { return keys_by_name(files.manifest, rename); })) {
    by_name.emplace_hint(by_name.end(), name, by_key.at(key));
  }
  return by_name;
}

}  // namespace

void load_mapped(const MappedRequest& request) {
  const Stages stages = Stages::of_load(request.group, request.path);
  // No rank changes its model before all have opened the files.
  std::vector<MappedWeights> weights;
  stages.run(PendingSave::finish_last);
  if (!request.files.empty()) {
    open_weights_together(stages, request.files, [&] {
      weights.clear();
      for (const Path& path : request.files) {
        weights.push_back(map_weights(path, request.rename));
      }
    });
  }
  LoadTransaction::run(stages, request.path, [&](LoadTransaction& transaction) {
    request.fill(weights, &transaction).check(request.strict, request.may_lack);
  });
}

}  // namespace shardine::detail
