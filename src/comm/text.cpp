#include "comm/text.h"

#include <c10/util/Exception.h>

#include <array>
#include <iomanip>
#include <sstream>

namespace shardine::detail {

std::string summary_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
}

std::string readable_bytes(int64_t bytes) {
  constexpr std::array kUnits{" B", " kB", " MB", " GB", " TB"};
  size_t unit = 0;
  auto value = static_cast<double>(bytes);
  for (; value >= 1000 && unit + 1 < kUnits.size(); ++unit) {
    value /= 1000;
  }
  return c10::str(std::fixed, std::setprecision(unit == 0 ? 0 : 1), value, kUnits[unit]);
}

std::string join_parts(std::initializer_list<std::string_view> parts) {
  std::string bytes;
  for (const std::string_view part : parts) {
    bytes.append(pack<uint64_t>({part.size()})).append(part);
  }
  return bytes;
}

std::vector<std::string> split_parts(std::string_view bytes) {
  std::vector<std::string> parts;
  while (!bytes.empty()) {
    const uint64_t size = unpack<uint64_t>(bytes.substr(0, sizeof(uint64_t))).at(0);
    parts.emplace_back(bytes.substr(sizeof(uint64_t), size));
    bytes = bytes.substr(sizeof(uint64_t) + size);
  }
  return parts;
}

Difference first_difference(const std::vector<std::string>& texts) {
  for (size_t rank = 1; rank < texts.size(); ++rank) {
    if (texts[rank] == texts[0]) {
      continue;
    }
    std::istringstream first(texts[0]);
    std::istringstream theirs(texts[rank]);
    Difference difference;
    while (difference.first == difference.theirs && (first || theirs)) {
      difference = {.rank = static_cast<int>(rank), .first = "", .theirs = ""};
      std::getline(first, difference.first);
      std::getline(theirs, difference.theirs);
    }
    return difference;
  }
  return {};
}

}  // namespace shardine::detail
