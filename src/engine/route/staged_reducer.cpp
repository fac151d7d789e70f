#include "engine/route/staged_reducer.h"

#include "comm/sum.h"
#include "device/activity.h"

#include <cstring>

namespace shardine::detail {
namespace {

// A shard is written in pieces, so that a rank that waits can sum while the rest is copied.
constexpr int64_t kPiece = 512 << 10;
// Smaller gradients, such as biases, wait for a larger one and are sent with it.
constexpr int64_t kWorthPolling = 16 << 10;

}  // namespace

StagedReducer::StagedReducer(Communicator& communicator, SharedTransport& transport)
    : communicator_(communicator),
      transport_(transport),
      rank_(communicator.rank()),
      sent_(communicator.size()) {
  for (int step = 1; step < communicator.size(); ++step) {
    peers_.push_back((rank_ + step) % communicator.size());
  }
}

void StagedReducer::before_opening() {
  sums_ = 0;
  for (const int peer : peers_) {
    transport_.staging(rank_, peer).mark();
  }
}

void StagedReducer::after_opening() const {
  for (const int peer : peers_) {
    transport_.staging(peer, rank_).skip_to_mark();
    transport_.wake(peer);
  }
}

void StagedReducer::abandon() {
  offered_.clear();
  sent_.assign(sent_.size(), {});
  summed_ = {};
  incoming_ = 0;
  target_ = {};
}

int64_t StagedReducer::incoming_bytes(const Reduction& reduction) const {
  return Ring::kLine + Ring::padded(reduction.bytes(rank_).size);
}

void StagedReducer::offer(Reduction reduction) {
  incoming_ += incoming_bytes(reduction);
  offered_.push_back(std::move(reduction));
}

void StagedReducer::poll(const Site& site) {
  if (!offered_.empty() && offered_.back().bytes(0).size >= kWorthPolling) {
    run(site, std::nullopt);
  }
}

void StagedReducer::advance(const Site& site) { run(site, transport_.staging(0, 1).capacity()); }

void StagedReducer::finish(const Site& site, c10::function_ref<void()> agree) {
  run(site, 0);
  agree();
}

void StagedReducer::run(const Site& site, std::optional<int64_t> bytes_left_to_receive) {
  if (offered_.empty()) {
    return;
  }
  const std::string unit = offered_.back().unit;
  const ActivityScope reducing(Activity::kReduce, unit);
  bool summoned = false;
  const auto work = [&]() -> std::optional<int> {
    std::optional<int> awaited;
    for (const int peer : peers_) {
      if (send(peer)) {
        awaited = peer;
      }
    }
    if (const auto late = sum(); late && incoming_ - summed_.done > bytes_left_to_receive) {
      awaited = late;
    }
    remove_finished();
    if (!bytes_left_to_receive) {
      return std::nullopt;
    }
    summoned = awaited && transport_.is_summoned(communicator_.agreements() + 1);
    return summoned ? std::nullopt : awaited;
  };
  communicator_.await(site, [&](Clock::time_point deadline) { transport_.drive(work, deadline); });
  if (summoned) {
    communicator_.agree(site);  // throws, with the other rank's failure
  }
}

std::optional<int> StagedReducer::send(int peer) {
  const Ring ring = transport_.staging(rank_, peer);
  for (Cursor& cursor = sent_[peer]; cursor.index < offered_.size();) {
    ring.rewind();
    const std::span<std::byte> room = ring.room();
    if (room.empty()) {
      return peer;
    }
    const Reduction& reduction = offered_[cursor.index];
    const bool used = reduction.gradient.defined();
    const int64_t size = used ? reduction.bytes(peer).size : 0;
    if (cursor.started) {
      const int64_t bytes = std::min({std::ssize(room), size - cursor.done, kPiece});
      std::memcpy(room.data(), reduction.rows_for(peer) + cursor.done, bytes);
      ring.commit(bytes);
      cursor.done += bytes;
      add_to(Count::kBytesSent, bytes);
    } else {
      room[0] = static_cast<std::byte>(used);
      ring.commit(Ring::kLine);
      cursor.started = true;
    }
    transport_.wake(peer);
    if (cursor.done == size) {
      cursor = {.index = cursor.index + 1};
    }
  }
  return std::nullopt;
}

std::optional<int> StagedReducer::sum() {
  while (summed_.index < offered_.size()) {
    const Reduction& reduction = offered_[summed_.index];
    if (const auto late = summed_.started ? sum_piece(reduction) : start_sum(reduction)) {
      return late;
    }
    if (!target_.rows.defined() || summed_.done == reduction.bytes(rank_).size) {
      incoming_ -= incoming_bytes(reduction);
      summed_ = {.index = summed_.index + 1};
      ++sums_;
      target_ = {};
    }
  }
  return std::nullopt;
}

std::optional<int> StagedReducer::start_sum(const Reduction& reduction) {
  for (const int peer : peers_) {
    if (transport_.staging(peer, rank_).content().empty()) {
      return peer;
    }
  }
  senders_.clear();
  for (const int peer : peers_) {
    const Ring ring = transport_.staging(peer, rank_);
    if (ring.content()[0] != std::byte{0}) {
      senders_.push_back(peer);
    }
    ring.consume(Ring::kLine);
    transport_.wake(peer);
  }
  if (!senders_.empty() || reduction.gradient.defined()) {
    target_ = reduction.target();
  }
  summed_.started = true;
  return std::nullopt;
}

std::optional<int> StagedReducer::sum_piece(const Reduction& reduction) {
  int64_t bytes = std::min(reduction.bytes(rank_).size - summed_.done, 4 * kPiece);
  const RankMesh& mesh = reduction.spec.mesh();
  inputs_.assign(sent_.size(), nullptr);
  for (const int peer : senders_) {
    const std::span<const std::byte> content = transport_.staging(peer, rank_).content();
    if (content.empty()) {
      return peer;
    }
    inputs_[mesh.position_of(peer)] = content.data();
    bytes = std::min(bytes, std::ssize(content));
  }
  if (reduction.gradient.defined()) {
    inputs_[mesh.position_of(rank_)] = reduction.rows_for(rank_) + summed_.done;
  }
  const int64_t elements_done =
      summed_.done / static_cast<int64_t>(c10::elementSize(reduction.dtype));
  sum_in_tree({.target = static_cast<std::byte*>(target_.rows.mutable_data_ptr()) +
                         (elements_done * target_.rows.element_size()),
               .inputs = inputs_,
               .bytes = bytes,
               .dtype = reduction.dtype,
               .target_dtype = target_.rows.scalar_type(),
               .scale = reduction.scale,
               .accumulate = target_.accumulate});
  for (const int peer : senders_) {
    transport_.staging(peer, rank_).consume(bytes);
    transport_.wake(peer);
  }
  summed_.done += bytes;
  add_to(Count::kBytesReceived, bytes * std::ssize(senders_));
  return std::nullopt;
}

void StagedReducer::remove_finished() {
  size_t finished = summed_.index;
  for (const int peer : peers_) {
    finished = std::min(finished, sent_[peer].index);
  }
  offered_.erase(offered_.begin(), offered_.begin() + static_cast<ptrdiff_t>(finished));
  summed_.index -= finished;
  for (const int peer : peers_) {
    sent_[peer].index -= finished;
  }
}

}  // namespace shardine::detail
