#include "comm/monitor.h"

#include "comm/hub.h"
#include "comm/neighbours.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <list>
#include <set>

namespace shardine::detail {
namespace {

constexpr int kTickMilliseconds = 100;
// What a rank sent before it left may still be on its way, and may be all that a wait needs.
constexpr std::chrono::seconds kGraceAfterDeparture{1};
// How long the rank or the call that knows best has to name a culprit, before another does.
constexpr std::chrono::milliseconds kTimeToReport{500};
constexpr auto kPatienceWithHub = kRollCallTime + std::chrono::seconds(1);

/// Those of this process. Python seldom destroys a group before it exits.
struct LiveMonitors {
  static LiveMonitors& all() {
    static auto* const instance = new LiveMonitors;  // it outlives static objects that hold groups
    return *instance;
  }
  std::mutex mutex;
  std::set<Monitor*> monitors;
};

}  // namespace

struct Monitor::Aborts {
  void run() {
    const std::scoped_lock lock(mutex);
    if (!std::exchange(have_run, true)) {
      for (const auto& abort : functions) {
        call(abort);
      }
    }
  }
  static void call(const std::function<void()>& abort) {
    try {
      abort();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // That wait then ends at its deadline.
    }
  }

  std::mutex mutex;
  std::list<std::function<void()>> functions;
  bool have_run = false;
};

Monitor::Wait::Wait(Monitor& monitor, const Site& site, std::chrono::milliseconds patience)
    : monitor_(monitor) {
  const Lock lock(monitor_.mutex_);
  if (Waiting& waiting = monitor_.waiting_; waiting.depth++ == 0) {
    if (site.position != waiting.site.position || site.topic != waiting.site.topic) {
      std::swap(waiting.earlier_site, waiting.site);
      waiting.site = site;
    }
    waiting.since = Clock::now();
    waiting.patience = patience;
    waiting.is_overdue = waiting.needs_warning = false;
    monitor_.whereabouts_.clear();
  }
}

Monitor::Wait::~Wait() {
  const Lock lock(monitor_.mutex_);
  --monitor_.waiting_.depth;
}

Monitor::Monitor() : aborts_(std::make_shared<Aborts>()) {}

Monitor::Monitor(int rank, const std::string& token, Descriptor socket, std::unique_ptr<Hub> hub)
    : rank_(rank),
      aborts_(std::make_shared<Aborts>()),
      hub_(std::move(hub)),
      socket_(std::make_unique<MessageSocket>(std::move(socket))) {
  socket_->send(message_about(Subject::kGreeting, Greeting{.token = token, .rank = rank}));
  thread_ = std::thread([this] { run(); });
  [[maybe_unused]] static const int is_registered = std::atexit(leave_all);
  const std::scoped_lock lock(LiveMonitors::all().mutex);
  LiveMonitors::all().monitors.insert(this);
}

Monitor::~Monitor() {
  if (socket_) {
    const std::scoped_lock lock(LiveMonitors::all().mutex);
    LiveMonitors::all().monitors.erase(this);
    leave();
  }
}

void Monitor::leave_all() {
  // In a forked child, a thread that no longer exists may hold the lock.
  if (const Lock lock(LiveMonitors::all().mutex, std::try_to_lock); lock) {
    for (Monitor* monitor : LiveMonitors::all().monitors) {
      if (monitor->process_ == ::getpid()) {
        monitor->leave();
      }
    }
  }
}

void Monitor::leave() {
  {
    const Lock lock(mutex_);
    if (std::exchange(is_leaving_, true)) {
      return;
    }
    if (!is_in_pass_ && waiting_.depth == 0) {
      const uint64_t done = progress_ - (progress_ == failed_at_ ? 1 : 0);
      socket_->send(message_about(Subject::kDeparture, Departure{.rank = rank_, .progress = done}));
    }
    socket_->shut_down();
  }
  news_.notify_all();
  thread_.join();
  hub_.reset();
}

void Monitor::set_whereabouts(std::string_view text) {
  if (socket_ && ::getpid() == process_) {
    const Lock lock(mutex_);
    is_in_pass_ = !text.empty();
    if (is_in_pass_) {
      whereabouts_ = text;
    }
  }
}

void Monitor::note_neighbours(std::shared_ptr<const Neighbours> neighbours) {
  const Lock lock(mutex_);
  neighbours_ = std::move(neighbours);
}

std::shared_ptr<void> Monitor::on_loss(std::function<void()> abort) {
  const std::scoped_lock lock(aborts_->mutex);
  if (aborts_->have_run) {
    Aborts::call(abort);
  }
  const auto entry = aborts_->functions.insert(aborts_->functions.end(), std::move(abort));
  return {&*entry, [aborts = aborts_, entry, process = process_](void* /*entry*/) {
            if (::getpid() == process) {
              const std::scoped_lock later_lock(aborts->mutex);
              aborts->functions.erase(entry);
            }
          }};
}

std::vector<std::string> Monitor::share(const std::string& value, Clock::time_point deadline) {
  note_progress();
  Lock lock(mutex_);
  socket_->send(message_about(Subject::kShare, value));
  news_.wait_until(lock, deadline, [&] { return shared_ || loss_; });
  if (!shared_) {
    throw Unreachable(Unreachable::kUnknown, Unreachable::Reason::kLate);
  }
  std::vector<std::string> values = std::move(*shared_);
  shared_.reset();
  return values;
}

Loss Monitor::blame(const Unreachable& problem) {
  Lock lock(mutex_);
  if (socket_ && !loss_) {
    ask_for_roll_call();
    news_.wait(lock, [&] { return !asked_at_ || loss_ || is_leaving_; });
  }
  for (const auto& [departure, time] : departures_) {
    if (is_needed(departure)) {
      lose_to(departure);
    }
  }
  // A backend's own timeout looks like a lost connection.
  const bool is_late = problem.reason == Unreachable::Reason::kLate ||
                       (problem.peer == Unreachable::kUnknown && waiting_.is_overdue);
  if (socket_ && problem.reason != Unreachable::Reason::kLate) {
    // The peer may have closed its connections at its deadline, and be about to say why.
    news_.wait_for(lock, kTimeToReport, [&] { return loss_.has_value(); });
  }
  if (is_late && straggler_.rank != Unreachable::kUnknown && straggler_.rank != rank_) {
    lose({.culprit = straggler_, .reason = Unreachable::Reason::kLate});
  } else if (problem.peer == Unreachable::kUnknown && !is_late && !departures_.empty()) {
    lose({.culprit = {.rank = departures_.front().first.rank}});
  } else {
    lose({.culprit = {.rank = problem.peer}, .reason = problem.reason});
  }
  unreported_since_.reset();
  return loss_.value_or(Loss{});
}

std::string Monitor::earlier_site() {
  const Lock lock(mutex_);
  return waiting_.earlier_site.text();
}

void Monitor::give_up(const std::string& error) {
  const Lock lock(mutex_);
  lose({.error = error});
}

void Monitor::run() {
  Lock lock(mutex_);
  while (!is_leaving_) {
    if (socket_->is_closed()) {
      news_.wait_for(lock, std::chrono::milliseconds(kTickMilliseconds));
    } else {
      pollfd interest = socket_->interest();
      lock.unlock();
      ::poll(&interest, 1, kTickMilliseconds);
      lock.lock();
    }
    if (is_leaving_) {
      return;
    }
    try {
      for (const std::string& message : socket_->exchange()) {
        hear(message);
      }
      if (socket_->is_closed()) {
        note_departure({.rank = 0});
      }
      look_for_missed_ranks();
      look_at_wait();
      announce_death();
    } catch (const std::exception& error) {
      lose({.error = error_text("monitor", "rank ", rank_, " failed: ", error.what())});
    }
    if (loss_) {
      lock.unlock();
      aborts_->run();
      lock.lock();
    }
  }
}

void Monitor::hear(const std::string& message) {
  const auto subject = deserialize<Subject>(message);
  if (subject == Subject::kShare) {
    shared_ = body_of<std::vector<std::string>>(message);
    news_.notify_all();
  } else if (subject == Subject::kRollCall) {
    socket_->send(message_about(
        Subject::kPresence,
        Presence{.is_waiting = waiting_.depth > 0,
                 .progress = progress_,
                 .whereabouts = whereabouts_.empty() ? waiting_.site.text() : whereabouts_}));
  } else if (subject == Subject::kStraggler) {
    end_roll_call(body_of<Straggler>(message));
  } else if (subject == Subject::kDeparture) {
    note_departure(body_of<Departure>(message));
  } else if (subject == Subject::kLoss) {
    lose(body_of<Loss>(message));
  }
}

void Monitor::note_departure(const Departure& departure) {
  if (std::ranges::none_of(departures_,
                           [&](const auto& each) { return each.first.rank == departure.rank; })) {
    departures_.emplace_back(departure, Clock::now());
  }
}

bool Monitor::is_needed(const Departure& departure) const {
  return !departure.progress || progress_ > *departure.progress;
}

void Monitor::look_for_missed_ranks() {
  const Clock::time_point long_ago = Clock::now() - kGraceAfterDeparture;
  for (const auto& [departure, time] : departures_) {
    if (loss_ || time > long_ago || !is_needed(departure)) {
      continue;
    }
    const auto has_crashed = [&, rank = departure.rank] {
      const std::optional<int> status = neighbours_ ? neighbours_->exit_status(rank) : std::nullopt;
      return status ? *status != 0 : has_accelerator_.load();
    };
    if ((waiting_.depth > 0 && waiting_.since <= long_ago) ||
        (!departure.progress && has_crashed())) {
      lose_to(departure);
    }
  }
}

void Monitor::look_at_wait() {
  const Clock::time_point now = Clock::now();
  if (waiting_.depth > 0 && !waiting_.is_overdue && now - waiting_.since >= waiting_.patience) {
    waiting_.is_overdue = waiting_.needs_warning = true;
    ask_for_roll_call();
  }
  if (asked_at_ && socket_->is_closed()) {
    end_roll_call({});
  } else if (asked_at_ && now - *asked_at_ >= kPatienceWithHub) {
    end_roll_call({.rank = 0, .is_silent = true});
  }
}

void Monitor::ask_for_roll_call() {
  if (!asked_at_) {
    asked_at_ = Clock::now();
    socket_->send(message_about(Subject::kRollCall));
  }
}

void Monitor::end_roll_call(Straggler result) {
  asked_at_.reset();
  straggler_ = std::move(result);
  if (std::exchange(waiting_.needs_warning, false) && waiting_.depth > 0 && !loss_) {
    warn_of_wait(straggler_.rank == rank_ ? Straggler{} : straggler_, waiting_.site, rank_,
                 waiting_.patience);
  }
  news_.notify_all();
}

void Monitor::lose(Loss loss) {
  if (loss_) {
    return;
  }
  // After a goodbye the others know as much as this rank, and some may still finish their last
  // call.
  const bool has_said_goodbye =
      loss.error.empty() && std::ranges::any_of(departures_, [&](const auto& each) {
        return each.first.rank == loss.culprit.rank && each.first.progress && is_needed(each.first);
      });
  if (socket_ && !has_said_goodbye) {
    socket_->send(message_about(Subject::kLoss, loss));
    if (loss.error.empty() && loss.reason == Unreachable::Reason::kEnded) {
      unreported_since_ = Clock::now();
    }
  }
  loss_ = std::move(loss);
  is_lost_ = true;
  news_.notify_all();
}

void Monitor::lose_to(const Departure& departure) { lose({.culprit = {.rank = departure.rank}}); }

// An accelerator's backend may end the process when it is aborted, so there it cannot wait.
void Monitor::announce_death() {
  if (loss_ && unreported_since_ &&
      (has_accelerator_ || Clock::now() - *unreported_since_ >= kTimeToReport)) {
    unreported_since_.reset();
    static std::atomic_flag is_announced;  // a process may be in several groups
    if (!is_announced.test_and_set()) {
      std::cerr << error_text("monitor", "rank ", loss_->culprit.rank, " has died, so rank ", rank_,
                              " cannot go on. See that rank's output, and restart the job.\n");
    }
  }
}

}  // namespace shardine::detail
