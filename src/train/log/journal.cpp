#include "train/log/journal.h"

#include "train/log/events.h"

#include <array>
#include <charconv>

namespace shardine::detail {
namespace {

constexpr const char* kTableName = "metrics.csv";
constexpr std::string_view kColumns = "step,epoch,name,value";

/// On one line, and nothing that a spreadsheet would take for a formula.
std::string cell_of(const std::string& text) {
  std::string cell = text.find_first_of("=+-@\t\r") == 0 ? "'" : "";
  for (const char character : text) {
    cell += static_cast<unsigned char>(character) < ' ' ? ' ' : character;
    cell += character == '"' ? "\"" : "";
  }
  return cell.find_first_of(",;\"") != std::string::npos ? c10::str('"', cell, '"') : cell;
}

/// The shortest that reads back the same, in any locale.
std::string number_text(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

void append(std::ofstream& file, const Path& path, const std::string& bytes) {
  if (!(file << bytes << std::flush)) {
    throw Error(error_text("fit", system_fault("write", path).what(), "."));
  }
}

}  // namespace

Journal::Journal(Path folder, int64_t step) : folder_(std::move(folder)) {
  as_error("fit", [&] {
    local_store().make_folder(resolved(folder_), {});
    trim_table(step);
  });
  events_path_ = folder_ / events_file_name();
  events_.open(events_path_, std::ios::binary);
  append(events_, events_path_, start_events(step + 1));
}

void Journal::trim_table(int64_t step) {
  const Path path = folder_ / kTableName;
  std::ifstream earlier(path, std::ios::binary);
  uintmax_t kept = 0;
  for (std::string line; std::getline(earlier, line); kept += line.size() + 1) {
    if (kept == 0 && line.find(kColumns) == std::string::npos) {
      throw Fault(path.string(), " was not written by the Trainer. Move it, or use another folder");
    }
    int64_t row_step = 0;
    std::from_chars(line.data(), line.data() + line.size(), row_step);
    if (earlier.eof() || row_step > step) {  // a line with no end was cut by a kill
      break;
    }
    const size_t name = line.find(',', line.find(',') + 1) + 1;
    const size_t number = line.rfind(',') + 1;
    double value = NAN;
    std::from_chars(line.data() + number, line.data() + line.size(), value);
    note(line.substr(name, number - name - 1), row_step, value);
  }
  std::error_code is_new;
  std::filesystem::resize_file(path, kept, is_new);
  table_.open(path, std::ios::binary | std::ios::app);
  append(table_, path, kept == 0 ? c10::str(kColumns, "\n") : "");
}

void Journal::note(const std::string& name, int64_t step, double value) {
  if (name.find("loss") != std::string::npos && name != "loss_scale" && std::isfinite(value)) {
    losses_[name].emplace_back(step, value);
  }
}

void Journal::add(int64_t step, int64_t epoch, const Metrics& metrics) {
  std::string rows;
  for (const auto& [name, value] : metrics) {
    rows += std::to_string(step) + "," + std::to_string(epoch) + "," + cell_of(name) + "," +
            number_text(value) + "\n";
    note(cell_of(name), step, value);
  }
  append(table_, folder_ / kTableName, rows);
  append(events_, events_path_, scalar_events(step, metrics));
}

void Journal::draw() const {
  if (!losses_.empty()) {
    std::ofstream picture(folder_ / "loss.svg");
    append(picture, folder_ / "loss.svg", chart_of(losses_));
  }
}

}  // namespace shardine::detail
