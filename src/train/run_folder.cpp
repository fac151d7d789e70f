#include "train/run_folder.h"

#include "checkpoint/store/commit.h"
#include "comm/communicator.h"
#include "train/run_record.h"

#include <shardine/checkpoint.h>

namespace shardine::detail {
namespace {

constexpr const char* kStepsFolder = "checkpoints";

void copy_durably(const Path& from, const Path& to) {
  if (std::filesystem::is_symlink(from)) {
    std::filesystem::copy_symlink(from, to);
  } else if (is_folder(from)) {
    std::filesystem::create_directory(to, from);
    for (const std::string& name : local_store().names_in(from)) {
      copy_durably(from / name, to / name);
    }
    sync_path(to);
  } else {
    std::filesystem::copy_file(from, to);
    sync_path(to);
  }
}

}  // namespace

Path best_path(const Path& folder) { return folder / "best"; }

Path step_path(const Path& folder, int64_t step) {
  return folder / kStepsFolder / c10::str("step-", step);
}

EarlierRun find_earlier_run(const Path& folder, const Group& group) {
  EarlierRun found;
  if (group.rank() == 0) {
    found.latest = latest_checkpoint(folder / kStepsFolder).value_or("");
    found.has_best = as_error("fit", [&] { return has_checkpoint(best_path(folder)); });
  }
  return group.communicator().agree(
      {"fit", "the search for a checkpoint", {}, Site::Kind::kIndependent}, found)[0];
}

Path new_earlier_folder(const Path& folder) {
  for (int number = 1;; ++number) {
    if (Path earlier = folder / ("earlier-" + std::to_string(number)); !path_exists(earlier)) {
      local_store().make_folder(earlier, {});
      return earlier;
    }
  }
}

void move_into(const Path& folder, const Path& path) {
  const Path target = folder / path.filename();
  if (!path_exists(path) || local_store().move(path, target) == Store::Move::kDone) {
    return;
  }
  try {
    copy_durably(path, target);
    sync_path(folder);
    if (std::filesystem::is_directory(std::filesystem::symlink_status(path))) {
      remove_checkpoint(path);  // first, so that a kill leaves no part of one
    }
    local_store().remove_all(path);
  } catch (const std::filesystem::filesystem_error& error) {
    throw Fault("could not move ", path.string(), " to ", folder.string(), ": ",
                error.code().message());
  }
}

void check_finite_weights(const ShardedModel& model, int64_t step) {
  Communicator& communicator = model.group().communicator();
  std::optional<std::string> not_finite;
  for (const auto& [name, shard] : model.named_parameters()) {
    if (!not_finite && shard.local().requires_grad() &&
        !shard.local().isfinite().all().item<bool>()) {
      not_finite = name;
    }
  }
  for (const auto& name : communicator.agree({"fit", "the check of the weights"}, not_finite)) {
    if (name) {
      communicator.refuse(
          error_text("fit", "'", *name, "' is not finite after step ", step,
                     ". No checkpoint was changed. Check the data, or lower the learning rate. ",
                     kResumeKeepsRate));
    }
  }
}

}  // namespace shardine::detail
