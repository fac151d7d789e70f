#pragma once

// The text of metrics.csv.

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace shardine::detail {

inline constexpr std::string_view kTableHeader = "step,epoch,name,value\n";

struct MetricRow {
  int64_t step;
  int64_t epoch;
  std::string name;  ///< from `logged_name`
  double value;
};

/// A metric's name in all logs: UTF-8 on one line.
std::string logged_name(std::string_view name);

std::string line_of(const MetricRow& row);

/// Visits the rows of a table as the Trainer wrote it, or as a spreadsheet saved it again. A value
/// that is no number is NaN. Returns whether it is all the Trainer's own text, of which a kill may
/// have cut the last line short. Throws a `Fault` for another table, or a step that is no number.
bool read_table(const std::string& bytes, c10::function_ref<void(const MetricRow&)> visit);

}  // namespace shardine::detail
