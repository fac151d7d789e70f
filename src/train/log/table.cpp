#include "train/log/table.h"

#include "base/text.h"
#include "checkpoint/format/json.h"
#include "train/log/spreadsheet.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

namespace shardine::detail {
namespace {

/// What a spreadsheet would take for a formula.
bool is_formula(std::string_view text) {
  const size_t first = text.find_first_not_of(' ');
  return first != std::string_view::npos && text.find_first_of("=+-@") == first;
}

std::string cell_of(const std::string& name) {
  std::string cell = is_formula(name) ? "'" : "";
  for (const char character : name) {
    cell.append(character == '"' ? 2 : 1, character);
  }
  const bool needs_quotes = cell.find_first_of(",;\"") != std::string::npos ||
                            cell.starts_with(' ') || cell.ends_with(' ');
  return needs_quotes ? '"' + cell + '"' : cell;
}

std::string name_in(std::string_view cell) {
  return logged_name(cell.substr(cell.starts_with('\'') && is_formula(cell.substr(1)) ? 1 : 0));
}

/// The shortest that reads back the same, in any locale.
std::string number_text(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

/// How a table is written.
struct Dialect {
  char separator = ',';
  std::array<size_t, 4> columns{0, 1, 2, 3};  ///< of step, epoch, name and value

  /// Takes a record from the text, and returns those four cells.
  std::array<std::string, 4> take_cells(std::string_view& text) const {
    std::vector<std::string> cells = take_record(text, separator);
    // A spreadsheet that expects another separator makes one cell of a line.
    if (std::all_of(cells.begin() + 1, cells.end(), std::mem_fn(&std::string::empty))) {
      std::string_view line = cells[0];
      cells = take_record(line, ',');
    }
    cells.resize(std::ranges::max(columns) + 1);
    return {cells[columns[0]], cells[columns[1]], cells[columns[2]], cells[columns[3]]};
  }
};

std::optional<Dialect> dialect_of_header(std::string line) {
  constexpr std::array kNames{"step", "epoch", "name", "value"};
  for (char& character : line) {
    character =
        character >= 'A' && character <= 'Z' ? static_cast<char>(character | 0x20) : character;
  }
  for (const char separator : {';', '\t', '|', ','}) {
    std::string_view rest = line;
    std::vector<std::string> cells = take_record(rest, separator);
    if (cells[0].starts_with("step,epoch,")) {
      rest = cells[0];
      cells = take_record(rest, ',');
      if (line.find(separator) == std::string::npos) {
        continue;
      }
    }
    Dialect dialect{.separator = separator};
    std::ranges::transform(kNames, dialect.columns.begin(), [&](const char* name) {
      return std::ranges::find(cells, name) - cells.begin();
    });
    if (std::ranges::max(dialect.columns) < cells.size()) {
      return dialect;
    }
  }
  return std::nullopt;
}

/// Takes the text up to the end of the header, which a title may precede.
Dialect take_header(std::string_view& text) {
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    if (const std::optional<Dialect> dialect = dialect_of_header(std::string(line))) {
      return *dialect;
    }
  }
  throw Fault(
      "it has no header with step, epoch, name and value, so the Trainer cannot add to it. Move "
      "it, or use another folder");
}

/// That of the first cell of the column which shows it, or else `otherwise`. A step or an epoch in
/// plain digits shows that its column has none, so that "1.000" is a thousand there.
char decimal_mark_in(std::string_view rows, const Dialect& dialect, size_t column, char otherwise) {
  while (!rows.empty()) {
    const std::string cell = dialect.take_cells(rows)[column];
    if (column < 2 && !cell.empty() && cell.find_first_not_of("0123456789") == std::string::npos) {
      return '\0';
    }
    if (const std::optional<char> mark = decimal_mark_of(cell)) {
      return *mark;
    }
  }
  return otherwise;
}

std::optional<int64_t> count_in_cell(const std::string& cell, char decimal_mark) {
  const double number = number_in_cell(cell, decimal_mark).value_or(-1);
  return number >= 0 && number < 1e18 && number == std::floor(number)
             ? std::optional(static_cast<int64_t>(number))
             : std::nullopt;
}

/// A run that was going on when the table was saved has added rows of its own kind.
bool is_added_later(std::string_view line, const Dialect& dialect) {
  if (dialect.separator != ',' && line.find(dialect.separator) == std::string_view::npos) {
    return true;
  }
  if (dialect.columns == Dialect().columns) {
    return false;
  }
  std::string_view rest = line;
  const std::array<std::string, 4> cells = Dialect().take_cells(rest);
  const MetricRow row{count_in_cell(cells[0], '.').value_or(-1),
                      count_in_cell(cells[1], '.').value_or(-1), name_in(cells[2]),
                      number_in_cell(cells[3], '.').value_or(NAN)};
  // The table may have only these two swapped. Every epoch has a step.
  return line == line_of(row) && row.step >= row.epoch;
}

}  // namespace

std::string logged_name(std::string_view name) { return printable(as_utf8(name)); }

std::string line_of(const MetricRow& row) {
  return std::to_string(row.step) + "," + std::to_string(row.epoch) + "," + cell_of(row.name) +
         "," + number_text(row.value) + "\n";
}

bool read_table(const std::string& bytes, c10::function_ref<void(const MetricRow&)> visit) {
  if (kTableHeader.starts_with(bytes)) {
    return true;
  }
  const std::string text = decoded_text(bytes);
  std::string_view rest = text;
  const Dialect dialect = take_header(rest);
  const char value_mark = decimal_mark_in(rest, dialect, 3, dialect.separator == ';' ? ',' : '.');
  const char step_mark = decimal_mark_in(rest, dialect, 0, value_mark);
  const char epoch_mark = decimal_mark_in(rest, dialect, 1, value_mark);
  bool is_own = bytes.starts_with(kTableHeader);
  while (!rest.empty()) {
    std::string_view line = rest;
    std::array<std::string, 4> cells = dialect.take_cells(rest);
    line.remove_suffix(rest.size());
    char decimal_mark = value_mark;
    if (std::string_view own = line; is_added_later(line, dialect)) {
      cells = Dialect().take_cells(own);
      decimal_mark = '.';
    }
    const std::optional<int64_t> step = count_in_cell(cells[0], step_mark);
    const std::optional<int64_t> epoch = count_in_cell(cells[1], epoch_mark);
    const std::optional<double> value = number_in_cell(cells[3], decimal_mark);
    const bool is_cut_short = rest.empty() && !line.ends_with('\n');
    if (step && epoch && (!cells[3].empty() || !is_cut_short)) {
      const MetricRow row{*step, *epoch, name_in(cells[2]), value.value_or(NAN)};
      is_own = is_own && (is_cut_short || line == line_of(row));
      visit(row);
    } else if ((step || epoch) && value && !cells[2].empty()) {
      throw Fault("in line ", 1 + std::count(text.data(), line.data(), '\n'), " the ",
                  step ? "epoch " : "step ", in_quotes(cells[step ? 1 : 0]),
                  " is not a whole number. Correct it, or move the file");
    } else {  // an empty line, a note or a total
      is_own = is_own && is_cut_short && line.find_first_of("0123456789") == 0;
    }
  }
  return is_own;
}

}  // namespace shardine::detail
