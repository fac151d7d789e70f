#include "engine/route/message_reducer.h"

#include "comm/collectives.h"
#include "comm/sum.h"
#include "device/activity.h"
#include "device/memory.h"

#include <algorithm>

namespace shardine::detail {
namespace {

// Below this, one more stage costs more than sending everything to every replica.
constexpr int64_t kSmallestToSplit = 64 << 10;

/// Whether each replica sums only a piece of the shard.
bool is_summed_in_pieces(const Reduction& reduction) {
  return reduction.spec.mesh().replicas() > 2 &&
         reduction.spec.bytes(c10::elementSize(reduction.dtype)).size >= kSmallestToSplit;
}

/// The bytes of this rank's shard that the member at `index` of its replica group sums.
Range piece_of(const Reduction& reduction, int index) {
  const auto element_size = static_cast<int64_t>(c10::elementSize(reduction.dtype));
  const int64_t bytes = reduction.spec.bytes(element_size).size;
  if (!is_summed_in_pieces(reduction)) {
    return {.begin = 0, .size = bytes};
  }
  const Range piece = chunk_of(bytes / element_size, reduction.spec.mesh().replicas(), index);
  return {.begin = piece.begin * element_size, .size = piece.size * element_size};
}

}  // namespace

MessageReducer::Announcement MessageReducer::announcement() const {
  Announcement used;
  for (const Reduction& reduction : offered_) {
    used.push_back(reduction.gradient.defined());
  }
  return used;
}

void MessageReducer::after_agreement(const Site& site,
                                     const std::vector<Announcement>& announcements) {
  const size_t first_new = jobs_.size();
  const size_t ready = std::ranges::min_element(announcements, {}, &Announcement::size)->size();
  communicator_.await(site, [&](Clock::time_point /*deadline*/) {
    for (size_t i = 0; i < ready; ++i, offered_.pop_front()) {
      std::vector<bool> used(announcements.size());
      for (size_t rank = 0; rank < used.size(); ++rank) {
        used[rank] = announcements[rank][i];
      }
      if (std::ranges::find(used, true) != used.end()) {
        start(std::move(offered_.front()), std::move(used));
      }
    }
  });
  step(site, first_new);
}

void MessageReducer::start(Reduction reduction, std::vector<bool> used) {
  Job job{.reduction = std::move(reduction), .used = std::move(used)};
  job.target = job.reduction.target();
  if (const at::Tensor& rows = job.target.rows; rows.device() != job.reduction.device) {
    const at::Tensor memory = new_bytes(rows.nbytes(), job.reduction.device);
    job.home = std::exchange(job.target, {.rows = elements_of(memory, rows.scalar_type())});
  }
  if (job.reduction.spec.is_replicated()) {
    job.stage = Stage::kAllReduce;
    job.shard = job.reduction.gradient.defined() ? bytes_of(job.reduction.gradient) : at::Tensor();
  }
  jobs_.push_back(std::move(job));
}

void MessageReducer::step(const Site& site, size_t first_new) {
  if (jobs_.empty()) {
    return;
  }
  const std::string unit = jobs_.back().reduction.unit;
  const ActivityScope reducing(Activity::kReduce, unit);
  communicator_.wait(site, ticket_);
  streams_.wait(Role::kReduce, streams_.mark(Role::kCompute));
  {
    const Streams::Scope scope(streams_, Role::kReduce);
    ticket_ = communicator_.post(site, [&](Transfer& transfer) {
      const std::span<Job> arrived(jobs_.data(), first_new);
      std::ranges::for_each(arrived, [&](Job& job) { absorb(job); });
      retire(arrived);
      for (Job& job : jobs_) {
        plan(job, transfer);
      }
    });
  }
  // With the unit that is being sent, that makes two in flight.
  in_flight_.finish_all_but(1);
}

void MessageReducer::plan(Job& job, Transfer& transfer) const {
  if (job.stage != Stage::kAllGather) {
    plan_sum(job, transfer);
    return;
  }
  const Subgroup replicas = job.reduction.spec.replica_group();
  const auto piece = [&](int index) { return part_of(job.shard, piece_of(job.reduction, index)); };
  for (int index = 0; index < replicas.size(); ++index) {
    if (index != replicas.index()) {
      transfer.sends.push_back({replicas[index], piece(replicas.index())});
      transfer.receives.push_back({replicas[index], piece(index)});
    }
  }
}

// The first two stages are alike: each member of a subgroup receives its part of what the others
// have.
void MessageReducer::plan_sum(Job& job, Transfer& transfer) const {
  const Reduction& reduction = job.reduction;
  const bool scatters = job.stage == Stage::kReduceScatter;
  const Subgroup group = scatters ? reduction.spec.shard_group() : reduction.spec.replica_group();
  const auto part_for = [&](int index) {
    return scatters ? reduction.bytes(group[index]) : piece_of(reduction, index);
  };
  const auto has_gradient = [&](int rank) -> bool { return job.used[rank]; };
  const auto has_input = [&](int rank) {
    return scatters ? has_gradient(rank)
                    : std::ranges::any_of(reduction.spec.shard_group(rank).ranks(), has_gradient);
  };
  const bool sends = has_input(communicator_.rank());
  const at::Tensor own = scatters && sends ? bytes_of(reduction.gradient) : job.shard;
  const Range own_part = part_for(group.index());
  job.inputs.assign(group.size(), {});
  for (int index = 0; index < group.size(); ++index) {
    if (index == group.index()) {
      job.inputs[index] = sends ? part_of(own, own_part) : at::Tensor();
      continue;
    }
    if (sends) {
      transfer.sends.push_back({group[index], part_of(own, part_for(index))});
    }
    if (has_input(group[index])) {
      job.inputs[index] = new_bytes(own_part.size, reduction.device);
      transfer.receives.push_back({group[index], job.inputs[index]});
    }
  }
}

void MessageReducer::absorb(Job& job) const {
  const Reduction& reduction = job.reduction;
  const Subgroup replicas = reduction.spec.replica_group();
  const bool is_first_sum = job.stage == Stage::kReduceScatter || reduction.spec.is_replicated();
  const double scale = is_first_sum ? reduction.scale : 1;
  const auto new_shard = [&] {
    return new_bytes(reduction.bytes(communicator_.rank()).size, reduction.device);
  };
  const auto sum_into = [&](const at::Tensor& bytes) {
    sum_in_tree(job.inputs, reduction.dtype, scale, {.rows = elements_of(bytes, reduction.dtype)});
  };
  const bool can_receive_in_place =
      !job.target.accumulate && job.target.rows.scalar_type() == reduction.dtype;
  if (job.stage == Stage::kAllGather) {
    if (!can_receive_in_place) {
      sum_in_tree({job.shard}, reduction.dtype, 1, job.target);
    }
    job.stage = Stage::kDone;
  } else if (job.stage == Stage::kReduceScatter && replicas.size() > 1) {
    sum_into(job.shard = new_shard());
    job.stage = Stage::kAllReduce;
  } else if (is_summed_in_pieces(reduction)) {
    job.shard = can_receive_in_place ? bytes_of(job.target.rows) : new_shard();
    sum_into(part_of(job.shard, piece_of(reduction, replicas.index())));
    job.stage = Stage::kAllGather;
  } else {
    sum_in_tree(job.inputs, reduction.dtype, scale, job.target);
    job.stage = Stage::kDone;
  }
  job.inputs.clear();
}

void MessageReducer::retire(std::span<Job> absorbed) {
  Mark end = streams_.mark(Role::kReduce);
  std::vector<at::Tensor> memory;
  bool downloads = false;
  for (Job& job : absorbed) {
    memory.push_back(std::exchange(job.reduction.gradient, {}));
    if (job.stage != Stage::kDone || !job.home.rows.defined()) {
      continue;
    }
    if (!std::exchange(downloads, true)) {
      streams_.wait(Role::kCopy, end);
    }
    const Streams::Scope scope(streams_, Role::kCopy);
    const at::Tensor sum = memory.emplace_back(job.target.rows);
    const at::Tensor home = elements_of(job.home.rows, sum.scalar_type());
    if (job.home.accumulate) {
      sum.add_(home.to(sum.device(), /*non_blocking=*/true));
    }
    home.copy_(sum, /*non_blocking=*/true);
  }
  if (downloads) {
    end = downloaded_ = streams_.mark(Role::kCopy);
  }
  in_flight_.add(std::move(end), std::move(memory));
  std::erase_if(jobs_, [](const Job& job) { return job.stage == Stage::kDone; });
}

void MessageReducer::finish(const Site& site, c10::function_ref<void()> agree) {
  agree();  // starts what is still offered
  while (!jobs_.empty()) {
    step(site, jobs_.size());
  }
  settle();
}

void MessageReducer::abandon() {
  offered_.clear();
  in_flight_.add(streams_.mark(Role::kReduce), {});
  settle();
  jobs_.clear();
}

void MessageReducer::settle() {
  in_flight_.finish_all_but(0);
  Streams::wait_on_host(std::exchange(downloaded_, nullptr));
}

}  // namespace shardine::detail
