#include "checkpoint/save.h"

#include "checkpoint/commit.h"
#include "checkpoint/crc.h"
#include "checkpoint/generators.h"
#include "checkpoint/pending_save.h"
#include "checkpoint/portion.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/series.h"
#include "comm/collectives.h"
#include "comm/connect.h"

#include <chrono>

namespace shardine::detail {
namespace {

constexpr const char* kNothingSaved = "Nothing was saved, and no earlier checkpoint is lost.";

bool has_bytes(const Portion::Part& part) { return part.rows.size > 0 && part.whole.bytes() > 0; }

/// `id` differs between checkpoints, so that a file of one is never taken for another's.
FileLayout lay_out_portion(const Portion& portion, const std::string& id) {
  std::vector<NamedType> types;
  Json places = Json::object();
  for (const Portion::Part& part : portion.parts) {
    if (has_bytes(part)) {
      types.push_back({part.key, part.whole.with_rows(part.rows.size)});
      std::vector<int64_t> offsets(part.whole.in_file().shape.size());
      if (!part.whole.shape.empty()) {
        offsets[0] = part.rows.begin;
      }
      places[part.key] = {{"saved_offsets", offsets}};
    }
  }
  return lay_out_file(types, {{"format", "pt"},
                              {"DCP_VERSION", "1.0"},
                              {"DCP_SHARDING_INFO", json_text(places)},
                              {"shardine_id", id}});
}

/// Writes a rank's file, and returns what the manifest must know of it.
Json write_portion(Portion& portion, const Path& path, const std::string& id) {
  const FileLayout layout = lay_out_portion(portion, id);
  Json report = {{"size", layout.size},
                 {"header_checksum", crc_text(crc32c(layout.header))},
                 {"parts", Json::array()},
                 {"values", Json::object()}};
  File file = File::create(path);
  file.write(0, layout.header);
  auto next_offset = layout.offsets.begin();
  for (Portion::Part& part : portion.parts) {
    Json entry = part.whole.json();
    entry["key"] = part.key;
    if (has_bytes(part)) {
      int64_t offset = *next_offset++;
      const at::Tensor plain = plain_on_host(std::exchange(part.tensor, {}));
      entry["piece"] = {part.rows.begin, part.rows.size,
                        checksums_of(bytes_in(plain), [&](std::string_view bytes) {
                          file.write(std::exchange(offset, offset + std::ssize(bytes)), bytes);
                        })};
    }
    report["parts"].push_back(std::move(entry));
  }
  file.sync();
  return report;
}

void add_report(Manifest& manifest, int rank, const Json& report) {
  manifest.files.push_back(
      {shard_file_name(rank), count_at(report, "size"), string_at(report, "header_checksum")});
  for (const Json& part : report["parts"]) {
    StoredTensor& tensor = manifest.tensors[string_at(part, "key")];
    tensor.type = TensorType::from(part);
    if (const auto piece = part.find("piece"); piece != part.end()) {
      tensor.pieces.push_back({static_cast<size_t>(rank), (*piece)[0], (*piece)[1], (*piece)[2]});
    }
  }
  for (const auto& value : report["values"].items()) {
    manifest.items.at(value.key()).rank_values[rank] = value.value();
  }
}

void write_manifest(const Path& folder, Portion& portion, const std::vector<std::string>& reports) {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  Manifest manifest{.world_size = static_cast<int>(reports.size()),
                    .saved_at = std::chrono::duration_cast<std::chrono::microseconds>(now).count(),
                    .items = std::move(portion.items)};
  for (int rank = 0; rank < manifest.world_size; ++rank) {
    add_report(manifest, rank, parse_json(reports[rank]));
    const StoredFile& file = manifest.files.back();
    if (!path_exists(folder / file.name) || File::open(folder / file.name).size() != file.size) {
      throw Fault("rank 0 does not see all of ", (folder / file.name).string(),
                  ". All ranks must share the file system");
    }
  }
  for (auto& [key, tensor] : manifest.tensors) {
    std::ranges::sort(tensor.pieces, {}, &Piece::first_row);
  }
  const std::string text = manifest.text();
  // What could not be loaded must not replace what can.
  about(folder / kManifestName, [&] {
    if (std::ssize(text) > kLongestManifest) {
      throw Fault("it would have more bytes than the limit of ", kLongestManifest);
    }
    Manifest::parse(text);
  });
  write_text(folder / kManifestName, text);
}

/// A save whose ranks have agreed on who writes what.
struct PlannedSave {
  Path target;
  std::optional<int64_t> keep;
  Portion portion;

  /// Collective.
  void carry_out(Stages stages) {
    std::optional<Staging> staging;
    const Path name =
        stages.run_on_first([&] { return staging.emplace(target).folder().filename().string(); });
    std::string report;
    stages.run([&] {
      const Path folder = target.parent_path() / name;
      if (!is_folder(folder)) {
        throw Fault("rank ", stages.rank(), " does not see ", folder.string(),
                    ", which rank 0 has made. All ranks must share the file system");
      }
      const std::string id = name.string().substr(name.string().rfind('-') + 1);
      Json json = write_portion(portion, folder / shard_file_name(stages.rank()), id);
      for (const auto& [item_name, item] : portion.items) {
        if (stages.rank() != 0) {
          json["values"][item_name] = item.value;
        }
      }
      report = json_text(json);
    });
    const std::vector<std::string> reports = stages.gather(std::move(report));
    stages.set_outcome("No earlier checkpoint is lost.");
    stages.run([&] {
      if (staging) {
        write_manifest(staging->folder(), portion, reports);
        staging->commit();
      }
    });
    stages.set_outcome("The new checkpoint is saved, but older ones could not be removed.");
    stages.run([&] {
      if (staging && keep) {
        keep_last(target, *keep);
      }
    });
  }
};

PlannedSave plan_save(const Stages& stages, const SaveRequest& request) {
  PlannedSave planned{.target = {}, .keep = request.keep, .portion = {}};
  std::vector<Item> items;
  stages.run([&] {
    PendingSave::finish_last();
    planned.target = resolved(request.path);
    if (request.keep) {
      check_keep(request.path, *request.keep);
    }
    items = request.items();
    check_names("save", items);
    items.push_back(generators_item(items));
  });
  planned.portion = portion_of(stages, items);
  return planned;
}

}  // namespace

void save_items(const SaveRequest& request) {
  const Stages stages(request.group, "save", request.path, kNothingSaved);
  plan_save(stages, request).carry_out(stages);
}

std::shared_ptr<PendingSave> start_saving_items(const SaveRequest& request,
                                                const std::function<Group()>& connect_twin) {
  const Stages stages(request.group, "async_save", request.path, kNothingSaved);
  PlannedSave planned = plan_save(stages, request);
  stages.run([&] {
    for (Portion::Part& part : planned.portion.parts) {
      part.tensor = host_copy(part.tensor);
    }
  });
  const Group twin = stages.size() > 1 ? connect_twin() : new_solo_group();
  twin.set_timeout(request.group.timeout());
  return PendingSave::start([planned = std::move(planned),
                             later = Stages(twin, "save", request.path, kNothingSaved)]() mutable {
    planned.carry_out(later);
  });
}

}  // namespace shardine::detail
