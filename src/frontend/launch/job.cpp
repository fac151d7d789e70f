#include "frontend/launch/job.h"

#include "base/environment.h"
#include "base/text.h"
#include "frontend/launch/process.h"

#include <shardine/error.h>

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <climits>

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

std::string variable_text(const char* name) { return environment(name).value_or(""); }

using Names = std::initializer_list<const char*>;

/// Of the first variable that is set.
std::optional<int> first_number(Names names, int low, int high) {
  const auto* found =
      std::ranges::find_if(names, [](const char* name) { return environment(name).has_value(); });
  return found != names.end() ? std::optional(number_from_environment(*found, low, high))
                              : std::nullopt;
}

struct Variables {
  const char* rank;
  const char* size;
  Names local_rank = {};
  Names local_size = {};
};

Job job_of(const Variables& variables) {
  Job job{.size = number_from_environment(variables.size, 1, kMostRanks)};
  job.rank = number_from_environment(variables.rank, 0, job.size - 1);
  const std::optional<int> local_rank = first_number(variables.local_rank, 0, kMostRanks);
  job.local_rank = local_rank.value_or(job.rank);
  job.tells_local_rank = local_rank.has_value();
  const std::optional<int> local_size = first_number(variables.local_size, 1, kMostRanks);
  job.local_size = local_size.value_or(job.size);
  job.is_on_one_host = job.size == 1 || local_size == job.size;
  return job;
}

/// Completes a job whose rank 0 serves the store. Without MASTER_PORT, the port follows from the
/// job's name, in a range below the one that Linux hands out by itself.
Job served_by_rank_0(Job job, const std::string& default_host, const std::string& name) {
  const std::string host = environment("MASTER_ADDR").value_or(default_host);
  job.is_on_one_host = job.is_on_one_host || host == "localhost" || host.starts_with("127.");
  job.host = job.is_on_one_host ? kLoopback : host;
  if (job.host.empty()) {
    throw Error(error_text("launch",
                           "the ranks cannot find each other. Set MASTER_ADDR to the host of ",
                           "rank 0, on every rank (with mpirun: -x MASTER_ADDR=host)."));
  }
  if (environment("MASTER_PORT")) {
    job.port = number_from_environment("MASTER_PORT", 1, 65535);
  } else {
    job.port = static_cast<int>(20000 + (hash_of(name) % 12000));
    job.name = name;
  }
  job.serves_store = job.rank == 0;
  return job;
}

/// The same where the launcher gives all ranks one name, which then counts with MASTER_PORT too.
Job named_job(const Job& job, const std::string& default_host, const std::string& name) {
  Job served = served_by_rank_0(job, default_host, name);
  served.name = name;
  return served;
}

Job torchrun_job() {
  Job job = served_by_rank_0(job_of({"RANK", "WORLD_SIZE", {"LOCAL_RANK"}, {"LOCAL_WORLD_SIZE"}}),
                             "", variable_text("TORCHELASTIC_RUN_ID"));
  if (variable_text("TORCHELASTIC_USE_AGENT_STORE") == "True") {
    job.serves_store = false;
    job.host = environment("MASTER_ADDR").value_or(job.host);
  }
  return job;
}

/// A PMI launcher may not name its job in any variable. But the process that started this rank,
/// above any wrappers, is the same for all ranks of a host, and Hydra's proxies on all hosts are
/// told one address to report to.
std::string name_of_pmi_job(bool is_on_one_host) {
  for (const char* variable : {"PALS_APID", "ALPS_APP_ID", "PMI_JOBID"}) {
    if (environment(variable)) {
      return variable_text(variable);
    }
  }
  pid_t launcher = ::getppid();
  while (was_started_with(launcher, "PMI_RANK")) {
    launcher = parent_of(launcher);
  }
  const std::vector<std::string> words = arguments_of(launcher);
  for (size_t i = 0; i + 1 < words.size(); ++i) {
    if (words[i] == "--control-port") {
      return words[i + 1];
    }
  }
  return is_on_one_host ? std::to_string(launcher) : "";
}

Job pmi_job() {
  const Names local_size = {"MPI_LOCALNRANKS", "PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE"};
  Job job = job_of({"PMI_RANK",
                    "PMI_SIZE",
                    {"MPI_LOCALRANKID", "PMI_LOCAL_RANK", "PALS_LOCAL_RANKID"},
                    local_size});
  job.is_host_assumed = !environment("MASTER_ADDR") && !first_number(local_size, 1, kMostRanks);
  job.is_on_one_host = job.is_on_one_host || job.is_host_assumed;
  return served_by_rank_0(job, "", name_of_pmi_job(job.is_on_one_host));
}

/// The shell of `srun --pty bash` is the first task of a step whose others have ended, and what
/// is typed there is no task. A wrapper that is the task has a command among its arguments.
bool is_from_interactive_shell() {
  const pid_t task = first_number({"SLURM_TASK_PID"}, 1, INT_MAX).value_or(0);
  if (!environment("SLURM_PTY_PORT") || variable_text("SLURM_PROCID") != "0" ||
      task == ::getpid()) {
    return false;
  }
  const std::vector<std::string> words = arguments_of(task);
  if (words.empty() || !was_started_with(task, "SLURM_PROCID")) {
    return true;
  }
  const auto is_option = [](const std::string& word) { return word.starts_with('-'); };
  return std::all_of(words.begin() + 1, words.end(), is_option) ||
         (reads_from_terminal(task) && words[0].ends_with("sh") && is_option(words[1]));
}

/// A batch script has SLURM_PROCID but no step.
std::optional<Job> slurm_job() {
  if (environment("SLURM_STEP_NUM_TASKS").value_or("1") == "1" || is_from_interactive_shell()) {
    return std::nullopt;
  }
  Job job = job_of({"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", {"SLURM_LOCALID"}});
  const std::string nodes = variable_text("SLURM_STEP_NODELIST");
  const int hosts = first_number({"SLURM_STEP_NUM_NODES"}, 1, kMostRanks).value_or(0);
  job.is_on_one_host = hosts == 1 || (!nodes.empty() && nodes == first_host(nodes));
  job.local_size = hosts > 0 ? (job.size + hosts - 1) / hosts : job.size;
  return named_job(job, first_host(nodes),
                   variable_text("SLURM_JOB_ID") + "." + variable_text("SLURM_STEP_ID"));
}

/// Some launchers tell a task its rank and not the size of its job. Only those after the first
/// can know that they are not alone, and their failure ends the job.
void refuse_unknown_launcher() {
  for (const char* variable : {"RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE"}) {
    if (const std::string rank = environment(variable).value_or("0");
        rank != "0" && rank.find_first_not_of("0123456789") == std::string::npos) {
      throw Error(
          error_text("launch", variable, " says that this is rank ", rank,
                     " of a job, but no variable gives the size of that job. Set RANK, ",
                     "WORLD_SIZE and MASTER_ADDR on every rank; to train alone, set RANK=0 ",
                     "and WORLD_SIZE=1."));
    }
  }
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
  if (environment("SHARDINE_STORE")) {
    Job job = job_of({"SHARDINE_RANK", "SHARDINE_RANKS", {}, {"SHARDINE_RANKS"}});
    job.store_file = variable_text("SHARDINE_STORE");
    return job;
  }
  if (environment("RANK") && environment("WORLD_SIZE")) {
    return torchrun_job();
  }
  if (environment("OMPI_COMM_WORLD_RANK")) {
    return named_job(job_of({"OMPI_COMM_WORLD_RANK",
                             "OMPI_COMM_WORLD_SIZE",
                             {"OMPI_COMM_WORLD_LOCAL_RANK"},
                             {"OMPI_COMM_WORLD_LOCAL_SIZE"}}),
                     "",
                     variable_text("PMIX_NAMESPACE") + variable_text("OMPI_MCA_ess_base_jobid"));
  }
  const bool has_pmi = environment("PMI_RANK") && environment("PMI_SIZE");
  // srun may set PMI's variables too, and its own say more.
  const bool is_pmi_of_srun = !environment("MPI_LOCALNRANKS") &&
                              environment("PMI_RANK") == environment("SLURM_PROCID") &&
                              environment("PMI_SIZE") == environment("SLURM_STEP_NUM_TASKS");
  if (has_pmi && !is_pmi_of_srun) {
    return pmi_job();
  }
  std::optional<Job> job = slurm_job();
  if (!job) {
    refuse_unknown_launcher();
  }
  return job;
}

std::optional<int> local_rank_from_launcher(int rank, int size) {
  try {
    const std::optional<Job> job = job_from_environment();
    const bool tells = job && job->tells_local_rank && job->rank == rank && job->size == size;
    return tells ? std::optional(job->local_rank) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;  // the program has connected its ranks in a way of its own
  }
}

}  // namespace shardine::detail
