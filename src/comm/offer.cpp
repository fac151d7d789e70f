#include "comm/offer.h"

#include "base/text.h"

#include <algorithm>
#include <set>
#include <thread>

namespace shardine::detail {
namespace {

using Offer = std::optional<uint64_t>;

struct LaunchedJob {
  Group world;
  pid_t process = ::getpid();
  std::thread::id thread = std::this_thread::get_id();
  bool has_joined = false;
  /// What rank 0 has done alone since the last agreement that was no offer.
  std::set<Offer> taken = {};
  uint64_t last_offer = 0;
};

std::optional<LaunchedJob>& launched_job() {
  static std::optional<LaunchedJob> job;
  return job;
}

/// What each rank offers. Nothing, if the others have ended before this rank's first joint call:
/// then the program has no such calls, while after one it has lost a rank.
std::vector<Offer> offers_of_all(LaunchedJob& job, const Site& site, uint64_t own) {
  Communicator& communicator = job.world.communicator();
  if (communicator.agreements() != job.last_offer) {
    job.taken.clear();
  }
  const uint64_t failures = communicator.shared_errors();
  try {
    std::vector<Offer> offers = communicator.offer(site, own);
    job.last_offer = communicator.agreements();
    return offers;
  } catch (const PeerError&) {
    if (job.has_joined || communicator.shared_errors() != failures) {
      throw;
    }
    return {std::nullopt};
  }
}

}  // namespace

JobScope::JobScope(const Group& world) { launched_job() = LaunchedJob{world}; }

JobScope::~JobScope() { launched_job().reset(); }

Group launched_world() {
  const std::optional<LaunchedJob>& job = launched_job();
  return job ? job->world : Group();
}

Group ranks_that_join(const std::string& operation, const std::string& what) {
  std::optional<LaunchedJob>& job = launched_job();
  if (!job || job->process != ::getpid() || job->thread != std::this_thread::get_id()) {
    return {};
  }
  const Site site{operation, "a call that other ranks may join", what, Site::Kind::kOffer};
  const uint64_t own = hash_of(what);
  while (true) {
    const std::vector<Offer> offers = offers_of_all(*job, site, own);
    const auto alike = std::ranges::count(offers, Offer(own));
    if (alike == job->world.size()) {
      job->has_joined = true;
      return job->world;
    }
    // Ranks that offer different things go in turn, since rank 0 may yet come to the others' call.
    const bool is_turn = offers[0] == own || std::ranges::count(offers, Offer()) > 0;
    if (job->taken.contains(own) || (is_turn && alike > 1)) {
      throw Error(error_text(operation, "several ranks, but not all at once, make ", what,
                             ". Make the call on every rank or on one, or pass `.group`."));
    }
    if (is_turn) {
      return {};
    }
    job->taken.insert(offers[0]);
  }
}

}  // namespace shardine::detail
