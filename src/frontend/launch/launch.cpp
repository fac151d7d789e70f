#include <shardine/launch.h>

#include "base/environment.h"
#include "comm/communicator.h"
#include "comm/connect.h"
#include "comm/offer.h"
#include "frontend/launch/crash_report.h"
#include "frontend/launch/job_store.h"
#include "frontend/launch/watcher.h"

#include <atomic>
#include <future>
#include <iostream>
#include <thread>

namespace shardine {
namespace detail {
namespace {

constexpr int kMostLocalRanks = 1024;

/// Whether this rank is the first of its job to report a failure. If the store does not say in
/// time, its host is in trouble too, and a second report is better than none.
bool is_first_to_report(const c10::intrusive_ptr<c10d::Store>& store) {
  if (!store) {
    return true;
  }
  std::packaged_task<bool()> ask([store] {
    try {
      return store->add("reports", 1) == 1;
    } catch (const std::exception&) {
      return true;
    }
  });
  std::future<bool> answer = ask.get_future();
  std::thread(std::move(ask)).detach();
  return answer.wait_for(std::chrono::seconds(1)) != std::future_status::ready || answer.get();
}

int run_rank(const Job& job, std::chrono::milliseconds timeout,
             const std::function<void(Group)>& body) {
  report_crashes(job.rank);
  c10::intrusive_ptr<c10d::Store> store;
  Group world;  // outlives the report, so that no rank can take this one's leaving for the cause
  try {
    const Membership membership{
        .rank = job.rank,
        .size = job.size,
        .timeout = timeout,
        .local_rank = job.tells_local_rank ? std::optional(job.local_rank) : std::nullopt};
    store = open_store(job, timeout);
    world = connect_for_good(store, membership);
    const JobScope scope(world);
    body(world);
    return 0;
  } catch (const std::exception& error) {
    if (dynamic_cast<const PeerError*>(&error) != nullptr) {
      std::this_thread::sleep_for(std::chrono::seconds(1));  // the rank at fault goes first
    }
    if (is_first_to_report(store)) {
      std::cerr << c10::str("rank ", job.rank, ": ", summary_of(error), "\n");
    }
    return 1;
  }
}

}  // namespace
}  // namespace detail

int launch(const LaunchOptions& options, const std::function<void(Group)>& body) {
  using namespace detail;  // NOLINT(*-using-namespace)
  try {
    if (options.ranks < 1 || options.ranks > kMostLocalRanks) {
      throw Error(error_text("launch", "ranks must be from 1 to ", kMostLocalRanks, ", got ",
                             options.ranks, "."));
    }
    if (options.timeout.count() <= 0) {
      throw Error(error_text("launch", "the timeout must be positive, got ",
                             options.timeout.count(), " ms."));
    }
    static std::atomic_flag launched;
    if (launched.test_and_set()) {
      throw Error(error_text("launch",
                             "a process may launch once, since each rank starts from the ",
                             "top of main. Do all the work in one body."));
    }
    const std::chrono::milliseconds timeout = timeout_from_environment(options.timeout);
    const std::optional<Job> job = job_from_environment();
    ::unsetenv("SHARDINE_STORE");  // a program that this rank runs is not part of the job
    if (!job && options.ranks > 1) {
      return start_and_watch(options.ranks, timeout);
    }
    return run_rank(job.value_or(Job{}), timeout, body);
  } catch (const Error& error) {
    std::cerr << c10::str(error.what(), "\n");
    return 1;
  }
}

}  // namespace shardine
