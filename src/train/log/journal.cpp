#include "train/log/journal.h"

#include "checkpoint/store/commit.h"
#include "train/log/events.h"
#include "train/run_folder.h"

#include <cmath>

namespace shardine::detail {

Journal::Journal(const FolderClaim& claim, int64_t step) : claim_(claim) {
  as_error("fit", [&] {
    start_events(step);
    finish_replacing(table_path_);
    finish_replacing(chart_path_);
    if (step == 0) {
      start_table();
    }
    resume_table(step);
    events_->append(restart_event(step + 1));  // NOLINT(*-optional-access)
  });
}

void Journal::start_events(int64_t step) {
  // It is opened twice, to learn before anything is changed whether a log can grow here.
  local_store().write_all(claim_.events_path(), version_event());
  try {
    events_.emplace(claim_.events_path());
    events_->append(scalar_events(step, {}));
  } catch (const Fault& fault) {
    std::error_code cannot_remove;
    std::filesystem::remove(claim_.events_path(), cannot_remove);
    throw Fault(fault.what(),
                ". The Trainer appends to its logs, which a mount such as Mountpoint for S3 does "
                "not allow. Use a folder on another file system; its subfolder 'checkpoints' may "
                "be a link to this one");
  }
}

void Journal::start_table() {
  bool has_rows = false;
  const std::string text = text_of_log(table_path_);
  about(table_path_, [&] { return read_table(text, [&](const MetricRow&) { has_rows = true; }); });
  const bool has_best = has_checkpoint(best_path(claim_.folder()));
  if (!has_rows && !has_best && !path_exists(chart_path_)) {
    return;
  }
  std::vector<Path> paths = claim_.earlier_events();
  paths.insert(paths.end(), {chart_path_, table_path_});
  if (has_best) {
    paths.push_back(best_path(claim_.folder()));
  }
  const Path earlier = new_earlier_folder(claim_.folder());
  for (const Path& path : paths) {
    move_into(earlier, path);
  }
  notice_ = "no checkpoint to resume from; the earlier run's files are now in " + earlier.string();
}

void Journal::resume_table(int64_t step) {
  const std::string text = text_of_log(table_path_);
  std::string kept(kTableHeader);
  const bool is_own = about(table_path_, [&] {
    return read_table(text, [&](const MetricRow& row) {
      if (row.step <= step) {
        kept += line_of(row);
        note(row);
      }
    });
  });
  if (is_own && text.starts_with(kept)) {
    truncate_log(table_path_, std::ssize(kept));
  } else {
    if (!kTableHeader.starts_with(text)) {  // it may have notes and columns of the user's
      const Path copy = new_earlier_folder(claim_.folder()) / table_path_.filename();
      local_store().write_all(copy, text);
      sync_path(copy.parent_path());
      notice_ = "metrics.csv was changed by another program; that version is now " + copy.string();
    }
    replace_log(table_path_, kept);
  }
  table_.emplace(table_path_);
}

void Journal::note(const MetricRow& row) {
  if (row.name.find("loss") != std::string::npos && row.name != "loss_scale" &&
      std::isfinite(row.value)) {
    losses_[row.name].add(row.step, row.value);
  }
}

// NOLINTBEGIN(*-optional-access): the constructor has opened both files
void Journal::add(int64_t step, int64_t epoch, const Metrics& metrics) {
  std::string lines;
  Metrics by_logged_name;
  for (const auto& [name, value] : metrics) {
    const MetricRow row{step, epoch, logged_name(name), value};
    lines += line_of(row);
    by_logged_name[row.name] = value;
    note(row);
  }
  as_error("fit", [&] {
    if (table_->is_changed()) {
      claim_.check();
      // A spreadsheet has saved it. What that has left may not end its last line.
      const int64_t size = path_exists(table_path_) ? File::open(table_path_).size() : 0;
      const bool ends_line = size == 0 || File::open(table_path_).read(size - 1, 1) == "\n";
      lines.insert(0, size == 0 ? kTableHeader : "");
      lines.insert(0, ends_line ? "" : "\n");
      table_.emplace(table_path_);
    }
    table_->append(lines);
    events_->append(scalar_events(step, by_logged_name));
  });
}

void Journal::sync() const {
  as_error("fit", [&] {
    claim_.check();
    table_->sync();
    events_->sync();
    if (!losses_.empty()) {
      replace_log(chart_path_, chart_of(losses_));
    }
  });
}
// NOLINTEND(*-optional-access)

}  // namespace shardine::detail
