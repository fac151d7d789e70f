#include "engine/route/message_reducer.h"

#include "comm/collectives.h"
#include "comm/sum.h"
#include "device/activity.h"
#include "device/memory.h"

#include <algorithm>

namespace shardine::detail {
namespace {

// Below this, one more stage costs more than sending everything to every replica.
constexpr int64_t kSmallestToCut = 64 << 10;

}  // namespace

std::string MessageReducer::announcement() const {
  std::string used;
  for (const Reduction& reduction : offered_) {
    used.push_back(reduction.gradient.defined() ? 1 : 0);
  }
  return used;
}

void MessageReducer::advance(const Site& site, const std::vector<std::string_view>& announcements) {
  const size_t first_new = jobs_.size();
  const size_t ready = std::ranges::min(announcements, {}, &std::string_view::size).size();
  communicator_.await(site, [&](Clock::time_point /*deadline*/) {
    for (size_t i = 0; i < ready; ++i, offered_.pop_front()) {
      std::vector<bool> used(announcements.size());
      for (size_t rank = 0; rank < used.size(); ++rank) {
        used[rank] = announcements[rank][i] != 0;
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
  if (job.reduction.cut.is_replicated()) {
    job.stage = Stage::kPieces;
    job.rows = job.reduction.gradient.defined() ? bytes_of(job.reduction.gradient) : at::Tensor();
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
  // With the unit that is travelling, that makes two in flight.
  in_flight_.finish_all_but(1);
}

ShardSpec MessageReducer::pieces_of(const Job& job) const {
  const Reduction& reduction = job.reduction;
  const int replicas = communicator_.size() / reduction.cut.shards();
  const int64_t bytes = reduction.bytes(communicator_.rank()).size;
  return {{bytes / static_cast<int64_t>(c10::elementSize(reduction.dtype))},
          replicas > 2 && bytes >= kSmallestToCut ? replicas : 1};
}

void MessageReducer::plan(Job& job, Transfer& transfer) const {
  if (job.stage != Stage::kTotals) {
    plan_terms(job, transfer);
    return;
  }
  const int rank = communicator_.rank();
  const int shards = job.reduction.cut.shards();
  const ShardSpec pieces = pieces_of(job);
  const auto piece_of = [&](int owner) {
    return part_of(job.rows, pieces.bytes(owner / shards, c10::elementSize(job.reduction.dtype)));
  };
  for (int peer = rank % shards; peer < communicator_.size(); peer += shards) {
    if (peer != rank) {
      transfer.sends.push_back({peer, piece_of(rank)});
      transfer.receives.push_back({peer, piece_of(peer)});
    }
  }
}

// The first two stages are alike: among some ranks, each is sent its part of what the others have.
void MessageReducer::plan_terms(Job& job, Transfer& transfer) const {
  const Reduction& reduction = job.reduction;
  const int rank = communicator_.rank();
  const int shards = reduction.cut.shards();
  const bool is_rows = job.stage == Stage::kRows;
  const ShardSpec pieces = pieces_of(job);
  const auto part_for = [&](int peer) {
    return is_rows ? reduction.bytes(peer)
                   : pieces.bytes(peer / shards, c10::elementSize(reduction.dtype));
  };
  const auto has_term = [&](int peer) {
    const auto first = job.used.begin() + (is_rows ? peer : reduction.cut.first_beside(peer));
    return std::any_of(first, first + (is_rows ? 1 : shards), std::identity());
  };
  const at::Tensor own = is_rows && has_term(rank) ? bytes_of(reduction.gradient) : job.rows;
  job.terms.assign(is_rows ? shards : communicator_.size() / shards, {});
  for (int index = 0; index < std::ssize(job.terms); ++index) {
    const int peer =
        is_rows ? reduction.cut.first_beside(rank) + index : (rank % shards) + (index * shards);
    if (peer != rank && has_term(rank)) {
      transfer.sends.push_back({peer, part_of(own, part_for(peer))});
    }
    if (peer != rank && has_term(peer)) {
      job.terms[index] = new_bytes(part_for(rank).size, reduction.device);
      transfer.receives.push_back({peer, job.terms[index]});
    } else if (has_term(peer)) {
      job.terms[index] = part_of(own, part_for(rank));
    }
  }
}

void MessageReducer::absorb(Job& job) const {
  const Reduction& reduction = job.reduction;
  const int shards = reduction.cut.shards();
  const double scale = job.stage == Stage::kRows || shards == 1 ? reduction.scale : 1;
  const auto new_rows = [&] {
    return new_bytes(reduction.bytes(communicator_.rank()).size, reduction.device);
  };
  const auto sum_into = [&](const at::Tensor& bytes) {
    sum_in_tree(job.terms, reduction.dtype, scale, {.rows = elements_of(bytes, reduction.dtype)});
  };
  const bool can_receive_in_place =
      !job.target.accumulate && job.target.rows.scalar_type() == reduction.dtype;
  if (job.stage == Stage::kTotals) {
    if (!can_receive_in_place) {
      sum_in_tree({job.rows}, reduction.dtype, 1, job.target);
    }
    job.stage = Stage::kDone;
  } else if (job.stage == Stage::kRows && shards < communicator_.size()) {
    sum_into(job.rows = new_rows());
    job.stage = Stage::kPieces;
  } else if (const ShardSpec pieces = pieces_of(job); !pieces.is_replicated()) {
    job.rows = can_receive_in_place ? bytes_of(job.target.rows) : new_rows();
    sum_into(part_of(
        job.rows, pieces.bytes(communicator_.rank() / shards, c10::elementSize(reduction.dtype))));
    job.stage = Stage::kTotals;
  } else {
    sum_in_tree(job.terms, reduction.dtype, scale, job.target);
    job.stage = Stage::kDone;
  }
  job.terms.clear();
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

void MessageReducer::finish(const Site& site) {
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
