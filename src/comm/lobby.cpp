#include "comm/lobby.h"

#include "base/serialize.h"
#include "base/text.h"
#include "comm/loss.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <algorithm>
#include <random>
#include <thread>

namespace shardine::detail {
namespace {

constexpr std::chrono::milliseconds kShortestPause{2};
constexpr std::chrono::milliseconds kLongestPause{250};
constexpr int kProbesPerLook = 32;
/// The rank that rank 0 is waiting for, if it has waited a while.
constexpr const char* kAwaitedKey = "shardine/awaited";

std::string question_key(int rank) { return c10::str("shardine/question/", rank); }
std::string answer_key(const std::string& question) { return "shardine/answer/" + question; }

/// What a rank has made, or the error that it got instead.
struct Attempt {
  std::string value = {};
  std::optional<int> failed_rank = std::nullopt;

  static auto fields(auto& self) { return std::tie(self.value, self.failed_rank); }
};

}  // namespace

std::string random_name() {
  std::random_device random;
  return c10::str(std::hex, random(), random(), random());
}

Lobby::Lobby(c10::intrusive_ptr<c10d::Store> store, const Membership& membership,
             HasEnded has_ended)
    : store_(std::move(store)),
      membership_(membership),
      has_ended_(std::move(has_ended)),
      last_probed_(membership.rank) {
  asking([&] { membership_.rank == 0 ? hand_out_prefix() : ask_for_prefix(); });
}

c10::intrusive_ptr<c10d::Store> Lobby::fresh_store() const {
  return c10::make_intrusive<c10d::PrefixStore>(prefix_, store_);
}

// Each rank asks under a name that it has just drawn, so no answer from an earlier run can reach
// it. Rank 0 may read an earlier run's question, so it answers until it hears back.
void Lobby::ask_for_prefix() {
  const std::string question = random_name();
  store_->set(question_key(membership_.rank), question);
  prefix_ = get(0, answer_key(question));
  store_->set(c10::str(prefix_, "/receipt/", membership_.rank), question);
}

void Lobby::hand_out_prefix() {
  prefix_ = "shardine/" + random_name();
  store_->set(question_key(0), prefix_);
  std::vector<std::string> answered(membership_.size);
  const auto answer = [&](int rank) {
    if (std::string question = get(rank, question_key(rank)); question != answered[rank]) {
      store_->set(answer_key(question), prefix_);
      answered[rank] = std::move(question);
    }
  };
  for (int rank = 1; rank < membership_.size; ++rank) {
    answer(rank);
  }
  for (int rank = 1; rank < membership_.size; ++rank) {
    wait_for(rank, [&] {
      if (store_->check({c10::str(prefix_, "/receipt/", rank)})) {
        return true;
      }
      answer(rank);
      return false;
    });
  }
}

std::string Lobby::confer(c10::function_ref<std::string()> report,
                          c10::function_ref<std::string(const std::vector<std::string>&)> decide) {
  std::exception_ptr own_error;
  const auto attempt = [&](c10::function_ref<std::string()> work) {
    try {
      return Attempt{.value = work()};
    } catch (const std::exception& error) {
      own_error = std::current_exception();
      return Attempt{.value = summary_of(error), .failed_rank = membership_.rank};
    }
  };
  const auto key = [&, round = ++rounds_](int rank) {
    return c10::str(prefix_, "/round ", round, "/", rank);
  };
  Attempt result = attempt(report);
  asking([&] {
    if (membership_.rank != 0) {
      store_->set(key(membership_.rank), serialize(result));
      result = deserialize<Attempt>(get(0, key(0)));
      return;
    }
    std::vector<std::string> reports{result.value};
    for (int rank = 1; rank < membership_.size && !result.failed_rank; ++rank) {
      result = deserialize<Attempt>(get(rank, key(rank)));
      reports.push_back(result.value);
    }
    if (!result.failed_rank) {
      result = attempt([&] { return decide(reports); });
    }
    store_->set(key(0), serialize(result));
  });
  if (own_error) {
    std::rethrow_exception(own_error);
  }
  if (result.failed_rank) {
    throw PeerError(error_text("connect", "rank ", *result.failed_rank, " failed: ", result.value));
  }
  return result.value;
}

std::string Lobby::get(int rank, const std::string& key) {
  wait_for(rank, [&] { return store_->check({key}); });
  return store_->get_to_str(key);
}

void Lobby::wait_for(int rank, c10::function_ref<bool()> has_come) {
  bool is_published = false;
  for (auto pause = kShortestPause; !has_come(); pause = std::min(2 * pause, kLongestPause)) {
    if (membership_.rank == 0 && pause == kLongestPause && !std::exchange(is_published, true)) {
      store_->set(kAwaitedKey, serialize(rank));
    }
    const auto waited = Clock::now() - start_;
    if (waited >= membership_.timeout) {
      throw PeerError(error_text("connect", "rank ", missing_rank(rank), " did not join rank ",
                                 membership_.rank, " within ",
                                 std::chrono::duration<double>(membership_.timeout).count(),
                                 " s. Every rank must set up its group at the same point."));
    }
    if (const auto patience = patience_for(membership_.timeout);
        waited >= patience && !std::exchange(has_warned_, true)) {
      warn_of_wait({.rank = missing_rank(rank)}, connecting_site(), membership_.rank, patience);
    }
    if (Clock::now() - last_look_ >= kLongestPause) {
      look_for_ended_ranks();
    }
    std::this_thread::sleep_for(pause);
  }
  if (is_published) {
    store_->set(kAwaitedKey, serialize(0));
  }
}

int Lobby::missing_rank(int awaited) const {
  if (membership_.rank == 0 || !store_->check({kAwaitedKey})) {
    return awaited;
  }
  const int rank = deserialize<int>(store_->get_to_str(kAwaitedKey));
  return rank == membership_.rank ? awaited : rank;
}

void Lobby::look_for_ended_ranks() {
  last_look_ = Clock::now();
  std::vector<int> ended;
  for (int probes = 0; has_ended_ && probes < std::min(membership_.size, kProbesPerLook);
       ++probes) {
    last_probed_ = (last_probed_ + 1) % membership_.size;
    if (last_probed_ != membership_.rank && has_ended_(last_probed_)) {
      ended.push_back(last_probed_);
    }
  }
  if (ended.empty()) {
    return;
  }
  // One that has been here may only have given up on another.
  int culprit = std::ranges::max(ended);
  try {
    const auto absent =
        std::ranges::find_if(ended, [&](int rank) { return !store_->check({question_key(rank)}); });
    culprit = absent != ended.end() ? *absent : culprit;
  } catch (const c10::DistError&) {  // NOLINT(bugprone-empty-catch)
    // The store has gone with rank 0.
  }
  throw PeerError(loss_text({.culprit = {.rank = culprit}}, connecting_site(), membership_.rank));
}

void Lobby::asking(c10::function_ref<void()> requests) {
  try {
    requests();
  } catch (const c10::DistNetworkError& error) {
    look_for_ended_ranks();
    throw PeerError(error_text("connect", "rank ", membership_.rank, " has lost the job's store, ",
                               "so rank 0 or the launcher has ended: ", summary_of(error)));
  }
}

}  // namespace shardine::detail
