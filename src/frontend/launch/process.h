#pragma once

// What /proc says of a process. Of one that has ended, or is another user's, it says nothing.

#include <sys/types.h>

#include <string>
#include <string_view>
#include <vector>

namespace shardine::detail {

std::vector<std::string> arguments_of(pid_t process);
/// Whether it was started with this environment variable.
bool was_started_with(pid_t process, std::string_view variable);
/// 0 if it has none.
pid_t parent_of(pid_t process);
bool reads_from_terminal(pid_t process);

}  // namespace shardine::detail
