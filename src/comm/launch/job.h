#pragma once

#include <optional>
#include <string>

namespace shardine::detail {

/// This process's part in a job that a launcher started.
struct Job {
  int rank = 0;
  int size = 1;
  /// The store is this file if it is not empty, else a server at `host` and `port`.
  std::string store_file = {};
  std::string host = {};
  int port = 0;
  bool serves_store = false;
};

/// Reads the variables of Shardine's own watcher, torchrun, Open MPI, MPICH or SLURM: of the first
/// that is there, and of that one alone. The order matters, since each may run inside the next.
std::optional<Job> job_from_environment();

/// The first host of a SLURM node list: "gpu01" for "gpu[01-04,07],login".
std::string first_host(const std::string& node_list);

}  // namespace shardine::detail
