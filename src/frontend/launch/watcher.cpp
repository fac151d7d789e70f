#include "frontend/launch/watcher.h"

#include "base/environment.h"
#include "comm/shared/mapping.h"
#include "frontend/launch/process.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <iostream>
#include <map>
#include <thread>

namespace shardine::detail {
namespace {

// After a failure, the others get this long to notice and to say what they saw; and as long again
// to end after a signal.
constexpr std::chrono::seconds kGrace{3};
constexpr int kSignalStatus = 128;

/// Catches the signals that ask a job to stop, while it lives.
class StopSignals {
 public:
  StopSignals() {
    caught_ = 0;
    struct sigaction action{};
    action.sa_handler = [](int signal) { caught_ = signal; };
    for (size_t i = 0; i < kSignals.size(); ++i) {
      ::sigaction(kSignals[i], nullptr, &previous_[i]);
      if (previous_[i].sa_handler != SIG_IGN) {  // nohup
        ::sigaction(kSignals[i], &action, nullptr);
      }
    }
  }
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals() {
    for (size_t i = 0; i < kSignals.size(); ++i) {
      ::sigaction(kSignals[i], &previous_[i], nullptr);
    }
  }
  [[nodiscard]] static int caught() { return caught_; }
  static int take() { return caught_.exchange(0); }

 private:
  static constexpr std::array kSignals{SIGINT, SIGTERM, SIGHUP};
  static inline std::atomic<int> caught_;
  std::array<struct sigaction, kSignals.size()> previous_{};
};

/// It has no name, so that nothing is left behind.
Descriptor make_store_file() {
  try {
    return make_memory_file(0);
  } catch (const Error&) {
    const std::string folder = environment("TMPDIR").value_or("/tmp");
    return Descriptor(checked(::open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600),
                              "make a temporary file"));
  }
}

std::vector<std::string> environment_of(int rank, int ranks, const Descriptor& store) {
  std::vector<std::string> variables{c10::str("SHARDINE_RANK=", rank),
                                     c10::str("SHARDINE_RANKS=", ranks),
                                     c10::str("SHARDINE_STORE=/proc/self/fd/", store.get())};
  if (!environment("OMP_NUM_THREADS")) {
    cpu_set_t cores;
    const int count = ::sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
    variables.push_back(c10::str("OMP_NUM_THREADS=", std::max(1, count / ranks)));
  }
  for (char* const* variable = environ; *variable != nullptr; ++variable) {
    variables.emplace_back(*variable);
  }
  return variables;
}

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) {
    pointers.push_back(text.data());
  }
  pointers.push_back(nullptr);
  return pointers;
}

/// The processes of a job. None outlives it.
class Ranks {
 public:
  Ranks() = default;
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  ~Ranks() {
    signal(SIGKILL);
    for (const auto& [process, rank] : running_) {
      while (::waitpid(process, nullptr, 0) < 0 && errno == EINTR) {
      }
    }
  }

  void start(int rank, int ranks, const Descriptor& store) {
    std::vector<std::string> arguments = arguments_of(::getpid());
    std::vector<std::string> variables = environment_of(rank, ranks, store);
    const std::vector<char*> argv = pointers_to(arguments);
    const std::vector<char*> envp = pointers_to(variables);
    // By its real path, so that ps shows the program's name; by /proc if it was rebuilt since.
    const std::string program = std::filesystem::read_symlink("/proc/self/exe");
    const pid_t watcher = ::getpid();
    const pid_t process = checked(::fork(), "start a rank");
    if (process == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      ::fcntl(store.get(), F_SETFD, 0);
      if (::getppid() == watcher) {
        ::execve(program.c_str(), argv.data(), envp.data());
        ::execve("/proc/self/exe", argv.data(), envp.data());
      }
      ::_exit(127);
    }
    running_[process] = rank;
  }

  void signal(int number) const {
    for (const auto& [process, rank] : running_) {
      ::kill(process, number);
    }
  }

  /// Collects ranks that end, until none runs or `enough` says so.
  template <typename Enough>
  void collect_until(Enough enough) {
    while (!running_.empty() && !enough()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      std::erase_if(running_,
                    [&](const auto& entry) { return collect(entry.first, entry.second); });
    }
  }

  void collect_for_grace() {
    const auto deadline = std::chrono::steady_clock::now() + kGrace;
    collect_until([&] { return std::chrono::steady_clock::now() >= deadline; });
  }

  /// Of the first rank that failed.
  [[nodiscard]] int status() const { return status_; }
  [[nodiscard]] const std::string& failure() const { return failure_; }

 private:
  bool collect(pid_t process, int rank) {
    int result = 0;
    if (checked(::waitpid(process, &result, WNOHANG), "wait for a rank") == 0) {
      return false;
    }
    if (status_ == 0 && WIFSIGNALED(result)) {
      status_ = kSignalStatus + WTERMSIG(result);
      failure_ = c10::str("rank ", rank, " was ended by signal ", WTERMSIG(result), " (",
                          ::strsignal(WTERMSIG(result)), ")");
    } else if (status_ == 0 && WEXITSTATUS(result) != 0) {
      status_ = WEXITSTATUS(result);
      failure_ = c10::str("rank ", rank, " ended with status ", status_);
    }
    return true;
  }

  std::map<pid_t, int> running_;
  int status_ = 0;
  std::string failure_;
};

}  // namespace

int start_and_watch(int ranks, std::chrono::milliseconds timeout) {
  const Descriptor store = make_store_file();
  const StopSignals signals;
  Ranks job;
  for (int rank = 0; rank < ranks; ++rank) {
    job.start(rank, ranks, store);
  }
  job.collect_until([&] { return job.status() != 0 || StopSignals::caught() != 0; });
  if (const int signal = StopSignals::caught(); signal != 0) {
    // Ranks that catch it, to save a checkpoint, have until the deadline or until one has failed.
    job.collect_until([&, deadline = std::chrono::steady_clock::now() + timeout] {
      if (const int again = StopSignals::take(); again != 0) {
        job.signal(again);
      }
      return job.status() != 0 || std::chrono::steady_clock::now() >= deadline;
    });
    job.collect_for_grace();
    std::cerr << error_text("launch", "stopped by signal ", signal, " (", ::strsignal(signal),
                            ").\n");
    return kSignalStatus + signal;
  }
  if (job.status() != 0) {
    job.collect_for_grace();
    job.signal(SIGTERM);
    job.collect_for_grace();
    std::cerr << error_text("launch", job.failure(), "; the job is stopped.\n");
  }
  return job.status();
}

}  // namespace shardine::detail
