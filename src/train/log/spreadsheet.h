#pragma once

// Text, cells and numbers as spreadsheets save them in a CSV file.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardine::detail {

/// Without a byte order mark. UTF-16 becomes UTF-8, or throws a `Fault`.
std::string decoded_text(const std::string& bytes);

/// Takes a line from the text, or several if quotes span them. Returns at least one cell.
std::vector<std::string> take_record(std::string_view& text, char separator);

/// '.' or ',' if a number shows which is its decimal mark. "1,234" does not.
std::optional<char> decimal_mark_of(std::string_view cell);

/// Such as "1.234,5", "1 000", "(0.5)" or "12%". `decimal_mark` counts where the cell shows none.
std::optional<double> number_in_cell(std::string_view cell, char decimal_mark);

}  // namespace shardine::detail
