#pragma once

#include <shardine/group.h>

#include <chrono>
#include <functional>

namespace shardine {

struct LaunchOptions {
  /// How many processes to start, from 1 to 1024. Under torchrun, srun or mpirun, theirs count.
  int ranks = 1;
  /// The deadline of every wait. `SHARDINE_TIMEOUT`, in seconds, overrides it.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
};

/// Runs `body` on every rank and returns the status for `main` to return: 0 if all went well.
///
/// Under torchrun, srun or mpirun this process joins the job. Otherwise it starts the program anew
/// for each rank and watches over them, so code before and after `launch` runs in every rank and
/// in the watcher. A process may launch once.
///
/// An exception that leaves `body`, the death of a rank, or Ctrl-C ends all ranks. The first cause
/// is printed once, on standard error.
[[nodiscard]] int launch(const LaunchOptions& options, const std::function<void(Group)>& body);

}  // namespace shardine
