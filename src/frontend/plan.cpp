#include "frontend/plan.h"

#include "comm/shared/shared_transport.h"
#include "engine/route/route.h"

#include <algorithm>
#include <cmath>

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
  check(job.tokens > 0 || !(job.recomputes || job.width > 0 || job.vocabulary > 0),
        "activations are counted from the tokens of a forward, so tokens must be positive",
        job.tokens);
}

/// What the forward leaves for the backward, or the backward of a block takes if that is more.
double activation_bytes(const PlannedJob& job) {
  // For each token a pre-norm block saves this many vectors of its width: the inputs and outputs of
  // two norms (4), the query, key, value and result of fused attention (4), and the MLP's hidden
  // layer before and after its activation (8). Its weights are 12 matrices of that width.
  constexpr double kSavedVectors = 16;
  constexpr double kMatrices = 12;
  // The logits, their log-softmax and the gradient of that, in fp32.
  constexpr double kLogitBytes = 12;
  const auto tokens = static_cast<double>(job.tokens);
  const auto blocks = static_cast<double>(job.units - 1);
  const double width = job.width > 0
                           ? static_cast<double>(job.width)
                           : std::sqrt(job.parameters / static_cast<double>(job.units) / kMatrices);
  const double input = tokens * width * job.param_bytes;
  const double logits = tokens * static_cast<double>(job.vocabulary) * kLogitBytes;
  return job.recomputes ? (blocks * input) + std::max(kSavedVectors * input, logits)
                        : (blocks * kSavedVectors * input) + logits;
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
    const double sent =
        (((gathers() * weights_) + gradients_) * (shards_ - 1) / shards_) + among_replicas();
    const double leaving = job_.hosts == 1 ? 0 : leaving_a_host(sent);
    return {.strategy = std::string(name),
            .shard_bytes = job_.parameters * bytes_per_parameter() / shards_,
            .buffer_bytes = unsharded_weights() + unreduced_gradients(),
            .activation_bytes = activation_bytes(job_),
            .sent_bytes = sent,
            .link_bytes = leaving,
            .link_seconds = leaving / job_.bandwidth,
            .messages = messages()};
  }

 private:
  [[nodiscard]] double bytes_per_parameter() const {
    // A backward that steps has the shards of the gradients of two units at a time.
    const double gradients = job_.steps_in_backward ? share_of(2) : 1;
    return (job_.weight_bytes * (1 + gradients)) +
           (job_.state_bytes * static_cast<double>(job_.states));
  }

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

  [[nodiscard]] double leaving_a_host(double sent) const {
    if (shards_ == neighbours_) {  // a replica is on one host
      return among_replicas() * neighbours_;
    }
    if (job_.is_native) {  // a ring passes each host once
      return sent;
    }
    // An all-to-all goes to all ranks alike. An all-gather enters a host once, if it has shared
    // memory to pass it on.
    const double to_other_hosts = (ranks_ - neighbours_) / ranks_;
    const double gathered = shards_ == 1 ? gradients_ : gathers() * weights_;
    return to_other_hosts *
           ((gradients_ * neighbours_) + (gathered * (job_.shares_memory ? 1 : neighbours_)));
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
      return job_.param_bytes == job_.weight_bytes ? 0 : weights_ / shards_;
    }
    // The root, the unit that computes, and the next.
    return reshards_ ? weights_ * share_of(3) : weights_;
  }

  [[nodiscard]] double unreduced_gradients() const {
    if (is_staged_) {
      return (gradients_ * share_of(1)) + std::min<double>(kStagingPerRank, gradients_);
    }
    // The unit that computes and the one that is being sent. An all-to-all receives as much again.
    const double units = job_.is_native ? 2 : 3;
    return gradients_ * share_of(job_.ranks == 1 ? 1 : units);
  }

  [[nodiscard]] double messages() const {
    // Ranks agree at both ends of both passes.
    const double agreements = 4 * std::ceil(std::log2(ranks_));
    const auto units = static_cast<double>(job_.units);
    if (is_staged_) {
      return agreements;
    }
    const double among_shards = shards_ > 1 ? gathers() + 1 : 0;
    if (job_.is_native) {
      return agreements + (units * (among_shards + (replicas_ > 1 ? 1 : 0)));
    }
    const auto tensors = static_cast<double>(job_.tensors);
    const double buckets = weights_ / tensors / shards_ >= kSmallestRowAlone ? tensors : units;
    return agreements + (buckets * ((among_shards * (shards_ - 1)) +
                                    ((replicas_ > 2 ? 2 : 1) * (replicas_ - 1))));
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
