#include "train/log/spreadsheet.h"

#include "checkpoint/format/json.h"

#include <c10/util/ScopeExit.h>
#include <iconv.h>

#include <algorithm>
#include <charconv>

namespace shardine::detail {

std::string decoded_text(const std::string& bytes) {
  if (!bytes.starts_with("\xff\xfe") && !bytes.starts_with("\xfe\xff")) {
    return bytes.substr(bytes.starts_with("\xef\xbb\xbf") ? 3 : 0);
  }
  iconv_t converter = ::iconv_open("UTF-8", "UTF-16");
  const auto close = c10::make_scope_exit([&] { ::iconv_close(converter); });
  std::string text(2 * bytes.size(), '\0');
  char* from = const_cast<char*>(bytes.data());  // which it only reads
  char* to = text.data();
  size_t unread = bytes.size();
  size_t room = text.size();
  if (::iconv(converter, &from, &unread, &to, &room) != 0) {
    throw Fault("it cannot be read as UTF-16. Save it as UTF-8");
  }
  text.resize(text.size() - room);
  return text;
}

std::vector<std::string> take_record(std::string_view& text, char separator) {
  std::vector<std::string> cells(1);
  size_t length = 0;  // of the last cell, without the spaces at its end
  bool is_quoted = false;
  while (!text.empty()) {
    const char character = text[0];
    text.remove_prefix(1);
    std::string& cell = cells.back();
    if (is_quoted && character == '"' && text.starts_with('"')) {
      cell += '"';
      text.remove_prefix(1);
    } else if (character == '"' && (is_quoted || cell.empty())) {
      is_quoted = !is_quoted;
    } else if (!is_quoted && (character == '\r' || character == '\n')) {
      text.remove_prefix(character == '\r' && text.starts_with('\n') ? 1 : 0);
      break;
    } else if (!is_quoted && character == separator) {
      cell.resize(length);
      cells.emplace_back();
    } else if (is_quoted || character != ' ' || !cell.empty()) {
      cell += character;
    }
    length = is_quoted || character != ' ' ? cells.back().size() : length;
  }
  cells.back().resize(length);
  return cells;
}

std::optional<char> decimal_mark_of(std::string_view cell) {
  const size_t last = cell.find_last_of(".,");
  if (last == std::string_view::npos) {
    return std::nullopt;
  }
  const char mark = cell[last];
  const char other = mark == '.' ? ',' : '.';
  if (cell.find(mark) != last) {
    return other;
  }
  const size_t first_digit = cell.find_first_of("0123456789");
  const size_t end = std::min(cell.find_first_not_of("0123456789", last + 1), cell.size());
  const bool may_group = end == last + 4 && first_digit < last && last - first_digit <= 3 &&
                         cell[first_digit] != '0' && cell.find(other) == std::string_view::npos &&
                         cell.find_first_of("eE") == std::string_view::npos;
  return may_group ? std::nullopt : std::optional(mark);
}

std::optional<double> number_in_cell(std::string_view cell, char decimal_mark) {
  constexpr std::string_view kMinusSign = "\u2212";
  decimal_mark = decimal_mark_of(cell).value_or(decimal_mark);
  std::string plain = cell.starts_with('(') || cell.starts_with(kMinusSign) ? "-" : "";
  for (const char character : cell) {
    // Thousands may be set apart by spaces that are not ASCII.
    const bool is_padding =
        std::string_view(".,' +()%").find(character) != std::string_view::npos ||
        static_cast<unsigned char>(character) >= 0x80;
    if (character == decimal_mark || !is_padding) {
      plain += character == decimal_mark ? '.' : character;
    }
  }
  double number = 0;
  const auto [end, error] = std::from_chars(plain.data(), plain.data() + plain.size(), number);
  if (error != std::errc() || end != plain.data() + plain.size()) {
    return std::nullopt;
  }
  return cell.ends_with('%') ? number / 100 : number;
}

}  // namespace shardine::detail
