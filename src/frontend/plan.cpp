#include "frontend/plan.h"

#include "comm/shared/shared_transport.h"
#include "engine/route/route.h"

#include <algorithm>

namespace shardine::detail {
namespace {

void check_job(const PlannedJob& job) {
  const auto check = [](bool holds, const char* rule, auto value) {
    require("plan", holds, rule, static_cast<double>(value));
  };
  check(job.parameters >= 1 && job.parameters <= 1e15, "parameters must be from 1 to 1e15",
        job.parameters);
  check(job.units >= 1, "units must be positive", job.units);
  check(job.tensors >= 1, "tensors must be positive", job.tensors);
  check(job.hosts >= 1, "hosts must be positive", job.hosts);
  check(job.ranks >= 1 && job.ranks % job.hosts == 0,
        "ranks counts those of all hosts, so it must be a positive multiple of hosts", job.ranks);
  check(job.bandwidth >= 1, "the bandwidth must be a byte per second or more", job.bandwidth);
  check(job.states >= 0, "states must not be negative", job.states);
}

/// One strategy on one mesh.
class PlannedLayout {
 public:
  PlannedLayout(const PlannedJob& job, Strategy strategy, int64_t shards)
      : job_(job),
        reshards_(strategy == Strategy::kFull),
        ranks_(static_cast<double>(job.ranks)),
        neighbours_(ranks_ / static_cast<double>(job.hosts)),
        shards_(static_cast<double>(shards)),
        replicas_(ranks_ / shards_),
        weights_(job.parameters * job.param_bytes),
        gradients_(job.parameters * job.reduce_bytes),
        shares_weights_(job.shares_memory && shards_ > 1 && shards_ <= neighbours_),
        is_staged_(job.shares_memory && job.hosts == 1 && job.ranks > 1 &&
                   replicas_ <= kMostStagedReplicas) {}

  [[nodiscard]] Estimate estimate(std::string_view name) const {
    const double among_shards = ((gathers() * weights_) + gradients_) * (shards_ - 1) / shards_;
    const double sent = among_shards + among_replicas();
    const double leaving = job_.hosts == 1 ? 0 : leaving_the_host(sent);
    return {.strategy = std::string(name),
            .shard_bytes =
                job_.parameters * sizeof(float) * (2 + static_cast<double>(job_.states)) / shards_,
            .buffer_bytes = unsharded_weights() + unreduced_gradients(),
            .sent_bytes = sent,
            .link_bytes = leaving * neighbours_,
            .link_seconds = leaving * neighbours_ / job_.bandwidth,
            .messages = messages()};
  }

 private:
  [[nodiscard]] double share_of(double units) const {
    return std::min(units / static_cast<double>(job_.units), 1.0);
  }

  /// How often a step all-gathers a weight. The root's stay for the backward.
  [[nodiscard]] double gathers() const {
    if (shares_weights_) {
      return 0;
    }
    return reshards_ ? 2 - share_of(1) : 1;
  }

  /// A replica is on one host, or else a rank's bytes go to all other ranks alike.
  [[nodiscard]] double leaving_the_host(double sent) const {
    return shards_ == neighbours_ ? among_replicas() : sent * (ranks_ - neighbours_) / (ranks_ - 1);
  }

  [[nodiscard]] double among_replicas() const {
    const double rows = gradients_ / shards_;
    if (is_staged_) {
      return rows * (ranks_ - shards_);
    }
    return rows * 2 * (replicas_ - 1) / replicas_;
  }

  [[nodiscard]] double unsharded_weights() const {
    if (shares_weights_ || shards_ == 1) {
      return job_.param_bytes == sizeof(float) ? 0 : weights_ / shards_;
    }
    // The root, the unit that computes, and the next.
    return reshards_ ? weights_ * share_of(3) : weights_;
  }

  [[nodiscard]] double unreduced_gradients() const {
    if (is_staged_) {
      return (gradients_ * share_of(1)) + std::min<double>(kStagingPerRank, gradients_);
    }
    // The unit that computes, the one that is being sent, and what arrives of that.
    return gradients_ * share_of(job_.ranks == 1 ? 1 : 3);
  }

  [[nodiscard]] double messages() const {
    // Ranks agree at both ends of both passes, and at each unit that sends something.
    const double busy_passes = (gathers() > 0 ? 1 : 0) + (is_staged_ ? 0 : 1);
    const double agreements = 4 + (busy_passes * static_cast<double>(job_.units));
    const double per_tensor = is_staged_ ? 0
                                         : ((gathers() + 1) * (shards_ - 1)) +
                                               ((replicas_ > 2 ? 2 : 1) * (replicas_ - 1));
    return (agreements * (ranks_ - 1)) + (static_cast<double>(job_.tensors) * per_tensor);
  }

  PlannedJob job_;
  bool reshards_;
  double ranks_;
  double neighbours_;  ///< the ranks of a host
  double shards_;
  double replicas_;
  double weights_;    ///< in bytes
  double gradients_;  ///< likewise
  bool shares_weights_;
  bool is_staged_;
};

}  // namespace

std::vector<Estimate> estimate(const PlannedJob& job) {
  check_job(job);
  std::vector<Estimate> estimates;
  for (const auto strategy :
       {Strategy::kDdp, Strategy::kZero1, Strategy::kZero2, Strategy::kFull}) {
    const PlannedLayout layout(job, strategy, strategy == Strategy::kDdp ? 1 : job.ranks);
    estimates.push_back(layout.estimate(name_of(strategy)));
  }
  if (job.hosts > 1 && job.ranks > job.hosts) {
    estimates.push_back(
        PlannedLayout(job, Strategy::kFull, job.ranks / job.hosts).estimate("hybrid"));
  }
  return estimates;
}

}  // namespace shardine::detail
