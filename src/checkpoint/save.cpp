#include "checkpoint/save.h"

#include "checkpoint/commit.h"
#include "checkpoint/crc.h"
#include "checkpoint/generators.h"
#include "checkpoint/held_checkpoint.h"
#include "checkpoint/pending_save.h"
#include "checkpoint/portion.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/series.h"
#include "checkpoint/series_name.h"
#include "comm/collectives.h"
#include "comm/connect.h"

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
Json write_portion(Portion& portion, Store::Writer& file, const std::string& id) {
  const FileLayout layout = lay_out_portion(portion, id);
  Json report = {{"size", layout.size},
                 {"header_checksum", crc_text(crc32c(layout.header))},
                 {"parts", Json::array()},
                 {"values", Json::object()}};
  std::map<int64_t, size_t> by_offset;
  for (const Portion::Part& part : portion.parts) {
    if (has_bytes(part)) {
      const int64_t offset = layout.offsets[by_offset.size()];
      by_offset[offset] = report["parts"].size();
    }
    report["parts"].emplace_back(part.whole.json())["key"] = part.key;
  }
  file.append(layout.header);
  for (const auto& [offset, index] : by_offset) {
    Portion::Part& part = portion.parts[index];
    const at::Tensor plain = plain_on_host(std::exchange(part.tensor, {}));
    report["parts"][index]["piece"] = {
        part.rows.begin, part.rows.size,
        checksums_of(bytes_in(plain), [&](std::string_view bytes) { file.append(bytes); })};
  }
  file.finish();
  return report;
}

void add_report(Manifest& manifest, int rank, const WriteId& id, const Json& report) {
  manifest.files.push_back(
      {shard_file_name(rank, id), count_at(report, "size"), string_at(report, "header_checksum")});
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

std::string manifest_text(const Staging& staging, Manifest manifest,
                          const std::vector<std::string>& reports) {
  const Path& folder = staging.folder();
  for (int rank = 0; rank < manifest.world_size; ++rank) {
    add_report(manifest, rank, staging.id(), parse_json(reports[rank]));
    const Path file = folder / manifest.files.back().name;
    if (!local_store().await(file) ||
        local_store().open_existing(file)->size() != manifest.files.back().size) {
      throw Fault("rank 0 does not see all of ", file.string(),
                  ". All ranks must share the file system");
    }
  }
  for (auto& [key, tensor] : manifest.tensors) {
    std::ranges::sort(tensor.pieces, {}, &Piece::first_row);
  }
  std::string text = manifest.text();
  // What could not be loaded must not replace what can.
  about(folder / kManifestName, [&] {
    if (std::ssize(text) > kLongestManifest) {
      throw Fault("it would have more bytes than the limit of ", kLongestManifest);
    }
    Manifest::parse(text);
  });
  return text;
}

/// A save whose ranks have agreed on who writes what.
struct PlannedSave {
  Path target;
  std::optional<int64_t> keep;
  Portion portion;

  /// Collective.
  void carry_out(Stages stages) {
    Store& store = local_store();
    std::optional<Staging> staging;
    const Json place = parse_json(stages.run_on_first([&] {
      staging.emplace(store, resolved(target));
      Json json = {{"id", staging->id()}};
      if (const std::optional<Access>& access = staging->access()) {
        json["access"] = {access->mode, access->group};
      }
      return json_text(json);
    }));
    const Path folder = stages.share_folder(target, staging ? staging->folder() : Path());
    std::string report;
    stages.run([&] {
      const WriteId id = place["id"];
      std::optional<Access> access;
      if (place.contains("access")) {
        access = {.mode = place["access"][0], .group = place["access"][1]};
      }
      const auto file = store.create(folder / shard_file_name(stages.rank(), id), access);
      Json json = write_portion(portion, *file, id);
      for (const auto& [item_name, item] : portion.items) {
        if (stages.rank() != 0) {
          json["values"][item_name] = item.value;
        }
      }
      report = json_text(json);
    });
    const std::vector<std::string> reports = stages.gather(std::move(report));
    stages.set_outcome("No earlier checkpoint is lost.");
    int64_t saved_at = 0;
    Path in_series;  // if it is a link, the series is beside the link
    stages.run([&] {
      if (staging) {
        in_series = resolved(target.parent_path()) / target.filename();
        Manifest manifest{.world_size = stages.size(),
                          .saved_at = time_of_saving(store, in_series),
                          .items = std::move(portion.items)};
        saved_at = manifest.saved_at;
        staging->commit(manifest_text(*staging, std::move(manifest), reports));
        staging.reset();
      }
    });
    stages.set_outcome("The new checkpoint is saved, but older ones could not be removed.");
    stages.run([&] {
      if (stages.rank() == 0 && keep) {
        keep_last(store, in_series, saved_at, *keep);
      }
    });
  }
};

PlannedSave plan_save(const Stages& stages, const SaveRequest& request) {
  PlannedSave planned{.target = {}, .keep = request.keep, .portion = {}};
  std::vector<Item> items;
  stages.run([&] {
    PendingSave::finish_last();
    take_held_checkpoint();
    planned.target = absolute_path(request.path);
    if (request.keep) {
      check_keep(planned.target, *request.keep);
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
