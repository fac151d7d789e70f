#include "checkpoint/opening.h"

namespace shardine::detail {

Path read_together(const Stages& stages, const Path& path, SourceKind kind,
                   c10::function_ref<void(Source&)> read) {
  const std::string found = stages.run_on_first([&] {
    if (kind == SourceKind::kWeights) {
      return std::string();
    }
    const Path folder = Source::folder_of(path);
    return join_parts({folder.string(), read_text(folder / kManifestName, kLongestManifest)});
  });
  std::optional<Source> source;
  stages.run([&] {
    if (kind == SourceKind::kWeights) {
      source = Source::of_weights(path);
    } else {
      const std::vector<std::string> parts = split_parts(found);
      source = Source::of_checkpoint(parts[0], parts[1]);
    }
    source->check_files(stages.rank(), stages.size());
  });
  // NOLINTBEGIN(*-optional-access)
  stages.run([&] { read(*source); });
  return source->path();
  // NOLINTEND(*-optional-access)
}

}  // namespace shardine::detail
