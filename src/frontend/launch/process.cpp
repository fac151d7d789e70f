#include "frontend/launch/process.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace shardine::detail {
namespace {

std::vector<std::string> entries_of(pid_t process, const char* file_name, char separator) {
  std::ifstream file(c10::str("/proc/", process, "/", file_name));
  std::vector<std::string> entries;
  for (std::string entry; std::getline(file, entry, separator);) {
    entries.push_back(entry);
  }
  return entries;
}

}  // namespace

std::vector<std::string> arguments_of(pid_t process) {
  return entries_of(process, "cmdline", '\0');
}

bool was_started_with(pid_t process, std::string_view variable) {
  const std::string prefix = c10::str(variable, "=");
  return std::ranges::any_of(entries_of(process, "environ", '\0'),
                             [&](const std::string& entry) { return entry.starts_with(prefix); });
}

pid_t parent_of(pid_t process) {
  constexpr std::string_view kLabel = "PPid:";
  for (const std::string& line : entries_of(process, "status", '\n')) {
    if (line.starts_with(kLabel)) {
      return std::stoi(line.substr(kLabel.size()));
    }
  }
  return 0;
}

bool reads_from_terminal(pid_t process) {
  std::error_code unknown;
  return std::filesystem::read_symlink(c10::str("/proc/", process, "/fd/0"), unknown)
      .string()
      .starts_with("/dev/pts/");
}

}  // namespace shardine::detail
