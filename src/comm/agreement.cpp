// The communicator's agreements. See Note [Agreements].

#include "base/text.h"
#include "comm/communicator.h"
#include "comm/header.h"
#include "comm/lost_batch.h"
#include "comm/step_count.h"
#include "comm/thread_guard.h"
#include "device/memory.h"

#include <algorithm>

namespace shardine::detail {
namespace {

/// See Note [Offers].
bool is_declined_offer(std::span<const Header> headers) {
  return std::ranges::any_of(headers, &Header::is_offer) &&
         !std::ranges::all_of(headers, &Header::is_offer) &&
         std::ranges::none_of(headers, &Header::has_failed);
}

}  // namespace

void Communicator::post_header(const Site& site, Header header) {
  header.steps = steps_->report();
  header.has_seen_threads = threads_->has_seen_threads();
  threads_->note_agreement();
  header_ticket_ = post(site, [&](Transfer& transfer) {
    pending_headers_ = std::make_unique<Headers>(header, rank_, size_);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) {
        transfer.sends.push_back({peer, pending_headers_->bytes_of(rank_)});
        transfer.receives.push_back({peer, pending_headers_->bytes_of(peer)});
      }
    }
  });
  ++agreements_;
}

std::span<const Header> Communicator::await_headers(const Site& site) {
  wait(site, header_ticket_);
  last_headers_ = std::move(pending_headers_);
  if (std::ranges::any_of(last_headers_->all(), &Header::has_seen_threads)) {
    threads_->note_threads_elsewhere();
  }
  return last_headers_->all();
}

void Communicator::check_agreement(const Site& site, std::span<const Header> headers) {
  if (const auto failed = std::ranges::find_if(headers, &Header::has_failed);
      failed != headers.end()) {
    lost_batch_->note_failure(headers, rank_);
    ++shared_errors_;
    throw PeerError(error_text(site.operation, "rank ", failed - headers.begin(), " failed in ",
                               failed->site.data(), ": ", failed->inline_body()));
  }
  if (const auto other = std::ranges::find_if(
          headers, [&](const Header& header) { return header.topic != headers[0].topic; });
      other != headers.end()) {
    refuse(error_text(site.operation, "ranks disagree: rank 0 is in ", headers[0].site.data(),
                      "; rank ", other - headers.begin(), " is in ", other->site.data(),
                      ". Every rank must make the same collective calls in the same order.",
                      lost_batch_->note_failure(headers, rank_).value_or("")));
  }
  if (const std::optional<std::string> apart = steps_->compare(headers, rank_);
      apart && site.kind != Site::Kind::kIndependent && site.kind != Site::Kind::kOffer) {
    refuse(error_text(site.operation, *apart));
  }
  lost_batch_->note_agreement(site);
}

std::vector<at::Tensor> Communicator::exchange_long_bodies(const Site& site,
                                                           std::span<const Header> headers,
                                                           std::string_view own) {
  std::vector<at::Tensor> bodies(size_);
  if (std::ranges::all_of(headers, &Header::holds_body)) {
    return bodies;
  }
  wait(site, post(site, [&](Transfer& transfer) {
         for (int rank = 0; rank < size_; ++rank) {
           if (!headers[rank].holds_body()) {
             bodies[rank] = host_bytes(headers[rank].body_size);
           }
         }
         if (bodies[rank_].defined()) {
           own.copy(static_cast<char*>(bodies[rank_].mutable_data_ptr()), own.size());
         }
         for (int peer = 0; peer < size_; ++peer) {
           if (peer != rank_) {
             transfer.sends.push_back({peer, bodies[rank_]});
             transfer.receives.push_back({peer, bodies[peer]});
           }
         }
       }));
  return bodies;
}

std::vector<std::string> Communicator::exchange_bodies(const Site& site, std::string_view body) {
  if (size_ == 1) {
    ++agreements_;
    return {std::string(body)};
  }
  const ThreadGuard::Turn turn(*threads_, site);
  if (pending_headers_) {  // this rank has failed, and has yet to see where the others were
    lost_batch_->note_failure(await_headers(site), rank_);
  }
  if (const std::optional<std::string> error = lost_batch_->take(site)) {
    refuse(*error);
  }
  std::span<const Header> headers;
  do {
    post_header(site, Header(site, body));
    headers = await_headers(site);
  } while (is_declined_offer(headers));
  check_agreement(site, headers);

  const std::vector<at::Tensor> long_bodies = exchange_long_bodies(site, headers, body);
  std::vector<std::string> bodies;
  bodies.reserve(size_);
  for (int rank = 0; rank < size_; ++rank) {
    const Header& header = headers[rank];
    const void* data =
        header.holds_body() ? header.body.data() : long_bodies[rank].const_data_ptr();
    bodies.emplace_back(static_cast<const char*>(data), header.body_size);
  }
  return bodies;
}

std::vector<std::optional<uint64_t>> Communicator::offer(const Site& site, uint64_t what) {
  if (size_ == 1) {
    return {what};
  }
  const ThreadGuard::Turn turn(*threads_, site);
  post_header(site, Header(site, serialize(what)));
  const std::span<const Header> headers = await_headers(site);
  if (!is_declined_offer(headers)) {
    check_agreement(site, headers);
  }
  std::vector<std::optional<uint64_t>> offers(size_);
  for (int rank = 0; rank < size_; ++rank) {
    if (headers[rank].is_offer()) {
      offers[rank] = deserialize<uint64_t>(headers[rank].inline_body());
    }
  }
  return offers;
}

void Communicator::fail(const Site& site, std::string_view cause) noexcept {
  ++shared_errors_;
  try {
    const ThreadGuard::Turn turn(*threads_, site);
    if (size_ == 1 || lost_batch_->take(site)) {
      return;  // nobody waits for this call
    }
    Header header(site, cause);
    header.has_failed = true;
    post_header(site, header);
    transport_->summon(agreements_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The group is broken, which the others learn without a message, or another thread has it.
  }
}

void Communicator::refuse(const std::string& text) {
  ++shared_errors_;
  throw Error(text + threads_->hint());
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
