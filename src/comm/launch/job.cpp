#include "comm/launch/job.h"

#include "comm/posix.h"

#include <charconv>

namespace shardine::detail {
namespace {

constexpr int kMostRanks = 1 << 20;

int number_from_environment(const char* name, int low, int high) {
  const std::string text = environment(name).value_or("");
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < low || value > high) {
    throw Error(error_text("launch", name, " must be a number from ", low, " to ", high, ", got '",
                           text, "'."));
  }
  return value;
}

Job job_of(const char* rank_name, const char* size_name) {
  const int size = number_from_environment(size_name, 1, kMostRanks);
  return {.rank = number_from_environment(rank_name, 0, size - 1), .size = size};
}

/// Completes a job whose rank 0 serves the store. Without MASTER_PORT, the port follows from the
/// job's name, in a range below the one that Linux hands out by itself.
Job served_by_rank_0(Job job, const std::string& default_host, const std::string& name) {
  job.host = environment("MASTER_ADDR").value_or(default_host);
  if (job.host.empty() && job.size > 1) {
    throw Error(error_text("launch",
                           "the ranks cannot find each other. Set MASTER_ADDR to the host of ",
                           "rank 0, on every rank (with mpirun: -x MASTER_ADDR=host)."));
  }
  job.port = environment("MASTER_PORT") ? number_from_environment("MASTER_PORT", 1, 65535)
                                        : static_cast<int>(20000 + (hash_of(name) % 12000));
  job.serves_store = job.rank == 0;
  return job;
}

}  // namespace

std::string first_host(const std::string& node_list) {
  std::string host;
  bool in_brackets = false;
  bool skipping = false;
  for (const char letter : node_list) {
    if (letter == '[' || letter == ']') {
      in_brackets = letter == '[';
      skipping = false;
    } else if (in_brackets && (letter == ',' || letter == '-')) {
      skipping = true;
    } else if (letter == ',') {
      break;
    } else if (!skipping) {
      host.push_back(letter);
    }
  }
  return host;
}

std::optional<Job> job_from_environment() {
  const auto value = [](const char* name) { return environment(name).value_or(""); };
  if (environment("SHARDINE_STORE")) {
    Job job = job_of("SHARDINE_RANK", "SHARDINE_RANKS");
    job.store_file = value("SHARDINE_STORE");
    return job;
  }
  if (environment("RANK") && environment("WORLD_SIZE")) {
    Job job = served_by_rank_0(job_of("RANK", "WORLD_SIZE"), "", value("TORCHELASTIC_RUN_ID"));
    job.serves_store = job.serves_store && value("TORCHELASTIC_USE_AGENT_STORE") != "True";
    return job;
  }
  if (environment("OMPI_COMM_WORLD_RANK")) {
    const bool on_one_host = value("OMPI_COMM_WORLD_LOCAL_SIZE") == value("OMPI_COMM_WORLD_SIZE");
    return served_by_rank_0(job_of("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
                            on_one_host ? "127.0.0.1" : "",
                            value("PMIX_NAMESPACE") + value("OMPI_MCA_ess_base_jobid"));
  }
  if (environment("PMI_RANK") && environment("MPI_LOCALNRANKS")) {  // MPICH and Intel MPI
    const bool on_one_host = value("MPI_LOCALNRANKS") == value("PMI_SIZE");
    // They do not name the job, but on one host its ranks have one parent.
    return served_by_rank_0(job_of("PMI_RANK", "PMI_SIZE"), on_one_host ? "127.0.0.1" : "",
                            on_one_host ? std::to_string(::getppid()) : "");
  }
  // A batch script has SLURM_PROCID but no step. An interactive shell is the first task of a step,
  // whose others have ended. Neither has started the ranks.
  const bool is_from_shell = environment("SLURM_PTY_PORT") && ::isatty(STDIN_FILENO) != 0 &&
                             value("SLURM_TASK_PID") != std::to_string(::getpid());
  if (environment("SLURM_STEP_NUM_TASKS").value_or("1") != "1" && !is_from_shell) {
    return served_by_rank_0(job_of("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
                            first_host(value("SLURM_STEP_NODELIST")),
                            value("SLURM_JOB_ID") + "." + value("SLURM_STEP_ID"));
  }
  return std::nullopt;
}

}  // namespace shardine::detail
