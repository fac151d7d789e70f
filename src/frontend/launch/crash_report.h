#pragma once

namespace shardine::detail {

/// From now on a segmentation fault prints a backtrace before it ends the process, unless the
/// program or a sanitizer handles that signal.
void report_crashes(int rank);

}  // namespace shardine::detail
