// The communicator's agreements. See Note [Agreements].

#include "base/text.h"
#include "comm/communicator.h"
#include "comm/header.h"
#include "comm/lost_batch.h"
#include "comm/monitor.h"
#include "comm/rounds.h"
#include "comm/step_count.h"
#include "comm/thread_guard.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

namespace shardine::detail {
namespace {

/// See Note [Offers].
bool is_declined_offer(std::span<const Header> headers) {
  return std::ranges::any_of(headers, &Header::is_offer) &&
         !std::ranges::all_of(headers, &Header::is_offer) &&
         std::ranges::none_of(headers, &Header::has_failed);
}

template <typename Record>
std::string_view bytes_of_record(const Record& record) {
  return {reinterpret_cast<const char*>(&record), sizeof(Record)};
}

template <typename Record>
std::vector<Record> gather_records(Communicator& communicator, const Site& site,
                                   const Record& own) {
  std::vector<Record> records(communicator.size());
  gather_in_rounds(communicator, site, bytes_of_record(own))
      .copy(reinterpret_cast<char*>(records.data()), records.size() * sizeof(Record));
  return records;
}

bool are_alike(const std::vector<Digest>& digests, uint64_t Digest::* part) {
  return std::ranges::count(digests, digests[0].*part, part) == std::ssize(digests);
}

/// Each rank's body, or one if they are all the same.
std::vector<std::string> bodies_of(Communicator& communicator, const Site& site,
                                   const std::vector<Digest>& digests, std::string_view own) {
  if (are_alike(digests, &Digest::body)) {
    return {std::string(own)};
  }
  std::vector<std::string> bodies;
  const Digest& longest = *std::ranges::max_element(digests, {}, &Digest::body_size);
  if (longest.holds_body()) {
    for (const Digest& digest : digests) {
      bodies.emplace_back(digest.held_body());
    }
    return bodies;
  }
  std::string padded(own);
  padded.resize(longest.body_size);
  const std::string all = gather_in_rounds(communicator, site, padded);
  for (const Digest& digest : digests) {
    bodies.push_back(all.substr(bodies.size() * padded.size(), digest.body_size));
  }
  return bodies;
}

}  // namespace

struct Communicator::Agreement {
  std::vector<Digest> digests;
  /// By rank, or one if they are all the same.
  std::vector<Header> headers;
};

Header Communicator::enter_agreement(const Site& site) {
  Header header(site);
  header.steps = steps_->report();
  header.has_seen_threads = threads_->has_seen_threads();
  threads_->note_agreement();
  monitor_->note_progress();
  ++agreements_;
  return header;
}

void Communicator::post_headers(const Site& site, const Header& own) {
  header_ticket_ = post(site, [&](Transfer& transfer) {
    pending_headers_ = std::make_unique<Headers>(own, rank_, size_);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) {
        transfer.sends.push_back({peer, pending_headers_->bytes_of(rank_)});
        transfer.receives.push_back({peer, pending_headers_->bytes_of(peer)});
      }
    }
  });
}

std::vector<Header> Communicator::await_headers(const Site& site) {
  wait(site, header_ticket_);
  const std::unique_ptr<Headers> headers = std::move(pending_headers_);
  return {headers->all().begin(), headers->all().end()};
}

Communicator::Agreement Communicator::exchange_digests(const Site& site, std::string_view body) {
  const Header own = enter_agreement(site);
  Agreement agreement{.digests = gather_records(*this, site, Digest(own, body)), .headers = {own}};
  if (std::ranges::any_of(agreement.digests, &Digest::has_failed)) {
    post_headers(site, own);
    agreement.headers = await_headers(site);
  } else if (!are_alike(agreement.digests, &Digest::header)) {
    agreement.headers = gather_records(*this, site, own);
  }
  if (std::ranges::any_of(agreement.headers, &Header::has_seen_threads)) {
    threads_->note_threads_elsewhere();
  }
  return agreement;
}

void Communicator::check_agreement(const Site& site, std::span<const Header> headers) {
  if (const auto failed = std::ranges::find_if(headers, &Header::has_failed);
      failed != headers.end()) {
    lost_batch_->note_failure(headers, rank_);
    ++shared_errors_;
    throw PeerError(error_text(site.operation, "rank ", failed - headers.begin(), " failed in ",
                               failed->site.data(), ": ", failed->cause.data()));
  }
  if (const auto other = std::ranges::find_if(
          headers, [&](const Header& header) { return header.topic != headers[0].topic; });
      other != headers.end()) {
    const std::optional<std::string> cause = lost_batch_->note_failure(headers, rank_);
    const std::string text =
        error_text(site.operation, "ranks disagree: rank 0 is in ", headers[0].site.data(),
                   "; rank ", other - headers.begin(), " is in ", other->site.data(),
                   ". Every rank must make the same collective calls in the same order.",
                   cause.value_or(site.why_collective));
    cause ? refuse_after_lost_batch(text) : refuse(text);
  }
  if (const std::optional<std::string> apart =
          steps_->compare(headers, headers.size() > 1 ? rank_ : 0);
      apart && site.kind != Site::Kind::kIndependent && site.kind != Site::Kind::kOffer) {
    refuse(error_text(site.operation, *apart));
  }
  lost_batch_->note_agreement(site);
}

std::vector<std::string> Communicator::exchange_bodies(const Site& site, std::string_view body) {
  if (!has_peers()) {
    if (size_ == 1 && steps_->is_interrupted()) {
      check_agreement(site, std::array{enter_agreement(site)});
    } else {
      ++agreements_;
    }
    return {std::string(body)};
  }
  const ThreadGuard::Turn turn(*threads_, site);
  if (pending_headers_) {  // this rank has failed, and has yet to see where the others were
    lost_batch_->note_failure(await_headers(site), rank_);
  }
  if (const std::optional<std::string> error = lost_batch_->take(site)) {
    refuse_after_lost_batch(*error);
  }
  if (before_agreement) {
    before_agreement(site);
  }
  Agreement agreement;
  do {
    agreement = exchange_digests(site, body);
  } while (is_declined_offer(agreement.headers));
  check_agreement(site, agreement.headers);
  return bodies_of(*this, site, agreement.digests, body);
}

std::vector<std::optional<uint64_t>> Communicator::offer(const Site& site, uint64_t what) {
  std::vector<std::optional<uint64_t>> offers(size_, what);
  if (!has_peers()) {
    return offers;
  }
  const ThreadGuard::Turn turn(*threads_, site);
  if (before_agreement) {
    before_agreement(site);
  }
  const auto [digests, headers] = exchange_digests(site, serialize(what));
  const bool is_declined = is_declined_offer(headers);
  if (!is_declined) {
    check_agreement(site, headers);
  }
  for (int rank = 0; rank < size_; ++rank) {
    offers[rank] = !is_declined || headers[rank].is_offer()
                       ? std::optional(deserialize<uint64_t>(digests[rank].held_body()))
                       : std::nullopt;
  }
  return offers;
}

void Communicator::fail(const Site& site, std::string_view cause) noexcept {
  try {
    const ThreadGuard::Turn turn(*threads_, site);
    const auto count = c10::make_scope_exit([&] { ++shared_errors_; });
    if (!has_peers() || lost_batch_->take(site)) {
      return;  // nobody waits for this call
    }
    if (before_agreement) {
      before_agreement(site);
    }
    Header header = enter_agreement(site);
    header.has_failed = true;
    monitor_->note_failure();
    cause.copy(header.cause.data(), header.cause.size() - 1);
    flood_rounds(*this, site, bytes_of_record(Digest(header, {})));
    post_headers(site, header);
    transport_->summon(agreements_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The group is broken, which the others learn without a message, or another thread has it.
  }
}

void Communicator::refuse(const std::string& text) {
  ++shared_errors_;
  throw Error(text + threads_->hint());
}

void Communicator::refuse_after_lost_batch(const std::string& text) {
  ++shared_errors_;
  throw PeerError(text + threads_->hint());
}

void Communicator::prepare(const Site& site, c10::function_ref<void()> work) {
  try {
    work();
  } catch (const std::exception& error) {
    fail(site, summary_of(error));
    throw;
  }
}

}  // namespace shardine::detail
