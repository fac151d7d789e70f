#include "checkpoint/save.h"

#include "checkpoint/format/crc.h"
#include "checkpoint/format/safetensors.h"
#include "checkpoint/generators.h"
#include "checkpoint/pending_save.h"
#include "checkpoint/portion.h"
#include "checkpoint/progress.h"
#include "checkpoint/reading/held_checkpoint.h"
#include "checkpoint/reading/series.h"
#include "checkpoint/reading/series_name.h"
#include "checkpoint/store/commit.h"
#include "comm/connect.h"
#include "comm/exchanges.h"

namespace shardine::detail {
namespace {

constexpr const char* kNothingSaved = "Nothing was saved, and no earlier checkpoint is lost.";

bool has_bytes(const Portion::Part& part) { return part.tensor.defined() && part.box.numel() > 0; }

/// `id` differs between checkpoints, so that a file of one is never taken for another's.
FileLayout lay_out_portion(const Portion& portion, const std::string& id) {
  std::vector<NamedType> types;
  Json sharding = Json::object();
  for (const Portion::Part& part : portion.parts) {
    if (has_bytes(part)) {
      types.push_back({part.key, part.type.with_shape(part.box.sizes)});
      std::vector<int64_t> offsets = part.box.offsets;
      offsets.resize(part.type.in_file().shape.size());
      sharding[part.key] = {{"saved_offsets", offsets}};
    }
  }
  return lay_out_file(types, {{"format", "pt"},
                              {"DCP_VERSION", "1.0"},
                              {"DCP_SHARDING_INFO", json_text(sharding)},
                              {"shardine_id", id}});
}

/// What rank 0 tells all ranks about the files that they are to write.
struct FileOrder {
  WriteId id;
  std::optional<Access> access;

  static auto fields(auto& self) { return std::tie(self.id, self.access); }
};

/// What a rank has written, for the manifest.
struct WriteReport {
  StoredFile file = {};
  std::map<std::string, StoredTensor> tensors = {};  ///< with this rank's piece, if it has one
  /// By item, the JSON of each value that differs from rank 0's.
  std::map<std::string, std::string> own_values = {};

  static auto fields(auto& self) { return std::tie(self.file, self.tensors, self.own_values); }
};

WriteReport write_portion(Portion& portion, const Path& folder, const FileOrder& order, int rank) {
  const std::string name = shard_file_name(rank, order.id);
  const auto file = store_of(folder).create(folder / name, order.access);
  const FileLayout layout = lay_out_portion(portion, order.id);
  WriteReport report{.file = {name, layout.size, crc_text(crc32c(layout.header))}};
  std::map<int64_t, Portion::Part*> by_offset;
  for (Portion::Part& part : portion.parts) {
    report.tensors[part.key] = {.type = part.type, .is_marked_sharded = part.is_marked_sharded};
    if (has_bytes(part)) {
      by_offset.emplace(layout.offsets[by_offset.size()], &part);
    }
  }
  ByteProgress progress("save", layout.size, rank == 0);
  const auto append = [&](std::string_view bytes) {
    file->append(bytes);
    progress.advance(std::ssize(bytes));
  };
  append(layout.header);
  for (const auto& [offset, part] : by_offset) {
    const at::Tensor plain = plain_on_host(std::exchange(part->tensor, {}));
    report.tensors[part->key].pieces.push_back(
        {static_cast<size_t>(rank), part->box, checksums_of(bytes_in(plain), append)});
  }
  file->finish();
  if (rank != 0) {
    for (const auto& [item_name, item] : portion.items) {
      report.own_values[item_name] = json_text(item.value);
    }
  }
  return report;
}

void add_report(Manifest& manifest, int rank, const WriteReport& report) {
  manifest.files.push_back(report.file);
  for (const auto& [key, written] : report.tensors) {
    StoredTensor& tensor = manifest.tensors[key];
    tensor.type = written.type;
    tensor.is_marked_sharded = written.is_marked_sharded;
    std::ranges::copy(written.pieces, std::back_inserter(tensor.pieces));
  }
  for (const auto& [name, value] : report.own_values) {
    manifest.items.at(name).rank_values[rank] = parse_json(value);
  }
}

std::string manifest_text(const Staging& staging, Manifest manifest,
                          const std::vector<WriteReport>& reports) {
  const Path& folder = staging.folder();
  for (int rank = 0; rank < manifest.world_size; ++rank) {
    add_report(manifest, rank, reports[rank]);
    const Path file = folder / manifest.files.back().name;
    if (!store_of(file).await(file) ||
        store_of(file).open_existing(file)->size() != manifest.files.back().size) {
      throw Fault("rank 0 does not see all of ", file.string(),
                  ". All ranks must share the file system");
    }
  }
  for (auto& [key, tensor] : manifest.tensors) {
    std::ranges::sort(tensor.pieces, {}, &Piece::box);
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
    Store& store = store_of(target);
    std::optional<Staging> staging;
    const FileOrder order = stages.run_on_first([&] {
      const Staging& made = staging.emplace(store, resolved(target));
      return FileOrder{made.id(), made.access()};
    });
    const Path folder = stages.share_folder(target, staging ? staging->folder() : Path());
    WriteReport report;
    stages.run([&] { report = write_portion(portion, folder, order, stages.rank()); });
    const std::vector<WriteReport> reports = stages.gather(report);
    stages.set_outcome("No earlier checkpoint is lost.");
    int64_t saved_at = 0;
    Path in_series;  // if it is a link, the series is beside the link
    stages.run([&] {
      if (staging) {
        in_series = is_url(target) ? target : resolved(target.parent_path()) / target.filename();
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
    store_of(planned.target);  // which may refuse a URL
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
      part.tensor = part.tensor.defined() ? host_copy(part.tensor) : part.tensor;
    }
  });
  // In a stage, or Ctrl-C on one rank would leave the threads of the others waiting for it.
  Group twin;
  stages.run([&] { twin = stages.size() > 1 ? connect_twin() : new_solo_group(); });
  twin.set_timeout(request.group.timeout());
  return PendingSave::start([planned = std::move(planned),
                             later = Stages(twin, "save", request.path, kNothingSaved)]() mutable {
    planned.carry_out(later);
  });
}

}  // namespace shardine::detail
