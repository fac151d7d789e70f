#pragma once

#include <optional>
#include <string>

namespace shardine::detail {

inline constexpr const char* kLoopback = "127.0.0.1";

/// This process's part in a job that a launcher started.
struct Job {
  int rank = 0;
  int size = 1;
  /// Its index among the ranks of its host, and their number. Where the launcher does not say,
  /// they are those of a job on one host.
  int local_rank = 0;
  int local_size = 1;
  bool tells_local_rank = false;
  /// What tells it from other jobs, if anything does.
  std::string name = {};
  /// The store is this file if it is not empty, else a server at `host` and `port`.
  std::string store_file = {};
  std::string host = kLoopback;
  int port = 0;
  bool serves_store = false;
  /// Then nothing of the job listens on the network.
  bool is_on_one_host = true;
  /// Nothing says where rank 0 is, so the ranks look for it on their own host.
  bool is_host_assumed = false;
};

/// Reads the variables of Shardine's own watcher, torchrun, Open MPI, SLURM or a PMI launcher
/// (MPICH, Intel MPI, Cray): of the first that is there, and of that one alone. The order matters,
/// since each may run inside the next. Throws for a task of a job that it cannot join.
std::optional<Job> job_from_environment();

/// What the launcher says, if there is one and it has started this process as that rank of a job of
/// that size.
std::optional<int> local_rank_from_launcher(int rank, int size);

/// The first host of a SLURM node list: "gpu01" for "gpu[01-04,07],login".
std::string first_host(const std::string& node_list);

}  // namespace shardine::detail
