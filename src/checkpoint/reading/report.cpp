#include "checkpoint/reading/report.h"

#include "checkpoint/format/values.h"
#include "checkpoint/item.h"
#include "checkpoint/reading/opening.h"

namespace shardine::detail {
namespace {

Json summary_of_source(const Source& source) {
  const Manifest& manifest = source.manifest();
  double bytes = 0;  // the sizes are not checked yet, and their sum could overflow
  for (const StoredFile& file : manifest.files) {
    bytes += static_cast<double>(file.size);
  }
  return {{"path", source.path().string()},
          {"version", manifest.version},
          {"world_size", manifest.world_size},
          {"saved_at", manifest.saved_at},
          {"bytes", static_cast<int64_t>(std::min(bytes, 9e18))}};
}

/// As after a copy of one checkpoint over another.
void add_stray_files(Json& faults, const Source& source) {
  const Contents contents = Contents::of(store_of(source.path()), source.path());
  const auto is_listed = [&](const Contents::Published& file) {
    return std::ranges::count(source.manifest().files, file.name, &StoredFile::name) > 0;
  };
  if (contents.staged.empty() && std::ranges::any_of(contents.published, is_listed)) {
    for (const Contents::Published& file : contents.published) {
      if (!is_listed(file)) {
        faults.push_back(c10::str((source.path() / file.name).string(), " is of another save, and ",
                                  "torch's reader would take it for one of this. Remove it"));
      }
    }
  }
}

}  // namespace

Json inspect_checkpoint(const Path& path) {
  const Source source = open_checked(store_of(expanded(path)), path);
  Json report = summary_of_source(source);
  report["items"] = report["tensors"] = Json::object();
  for (const auto& [name, item] : source.manifest().items) {
    std::set<std::string> keys;
    const auto add = [&](const Json& key) {
      if (const std::string first = without_rank(key); source.manifest().tensors.contains(first)) {
        keys.insert(first);
      }
    };
    each_tensor_in(item.value, add);
    for (const auto& [rank, value] : item.rank_values) {  // of other pipeline stages
      each_tensor_in(value, add);
    }
    int64_t bytes = 0;
    for (const std::string& key : keys) {
      bytes += source.type_of(key).bytes();
    }
    Json& entry = report["items"][name] = {{"kind", item.kind},
                                           {"type", item.type},
                                           {"tensors", keys.size()},
                                           {"bytes", bytes},
                                           {"differs_by_rank", !item.rank_values.empty()}};
    if (keys.empty() && item.kind != kinds::kOptimizer) {
      entry["value"] = item.value;
    }
  }
  for (const auto& [key, tensor] : source.manifest().tensors) {
    report["tensors"][key] = tensor.type.json();
  }
  return report;
}

Json verify_checkpoint(const Path& path, const OnBytes& progress) {
  Source source = open_checkpoint(store_of(expanded(path)), path);
  Json report = summary_of_source(source);
  report["faults"] = Json::array();
  const int64_t total = report["bytes"];
  int64_t done = 0;
  for (size_t file = 0; file < source.manifest().files.size(); ++file) {
    const int64_t before = done;
    try {
      source.verify_file(file, [&](int64_t bytes) { progress(done += bytes, total); });
    } catch (const Fault& fault) {
      report["faults"].push_back(fault.what());
    }
    // Its header counts too. A damaged manifest may give sizes whose sum overflows.
    done = before + std::min(source.manifest().files[file].size, total - before);
    progress(done, total);
  }
  add_stray_files(report["faults"], source);
  return report;
}

}  // namespace shardine::detail
