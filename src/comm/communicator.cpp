#include "comm/communicator.h"

#include "base/environment.h"
#include "comm/offer.h"
#include "device/activity.h"
#include "device/memory.h"

#include <algorithm>
#include <array>
#include <tuple>

namespace shardine::detail {
namespace {

struct Header {
  uint64_t topic = 0;
  uint64_t body_size = 0;
  uint64_t failed = 0;
  std::array<char, 232> site{};
  std::array<char, 768> body{};  ///< a longer body follows in a message of its own

  [[nodiscard]] bool holds_body() const { return body_size <= body.size(); }
};

const Header& header_in(const at::Tensor& bytes) {
  return *static_cast<const Header*>(bytes.const_data_ptr());
}

at::Tensor make_header(const Site& site, std::string_view body, bool failed) {
  Header header{.topic = hash_of(site.topic), .body_size = body.size(), .failed = failed ? 1U : 0U};
  site.text().copy(header.site.data(), header.site.size() - 1);
  body.copy(header.body.data(), header.body.size() - (failed ? 1 : 0));
  at::Tensor bytes = host_bytes(sizeof(Header));
  std::memcpy(bytes.mutable_data_ptr(), &header, sizeof(Header));
  return bytes;
}

bool is_offer(const at::Tensor& header) {
  static const uint64_t topic = hash_of(kOffer);
  return header_in(header).topic == topic;
}

bool has_failed(const at::Tensor& header) { return header_in(header).failed != 0; }

std::vector<std::string> offers_in(const std::vector<at::Tensor>& headers) {
  std::vector<std::string> offers;
  offers.reserve(headers.size());
  for (const at::Tensor& header : headers) {
    offers.emplace_back(header_in(header).body.data(),
                        is_offer(header) ? header_in(header).body_size : 0);
  }
  return offers;
}

int64_t bytes_in(const std::vector<Message>& messages) {
  int64_t bytes = 0;
  for (const Message& message : messages) {
    bytes += message.bytes.numel();
  }
  return bytes;
}

}  // namespace

Communicator::Communicator(int rank, std::vector<int> hosts, std::unique_ptr<Transport> transport,
                           std::shared_ptr<Neighbours> neighbours,
                           std::chrono::milliseconds timeout)
    : rank_(rank),
      size_(static_cast<int>(hosts.size())),
      hosts_(std::move(hosts)),
      neighbours_(std::move(neighbours)),
      transport_(std::move(transport)) {
  set_timeout(timeout);
}

Communicator::~Communicator() {
  if (size_ > 1 && ::getpid() != process_) {
    // A forked child has none of the transport's threads, and must not shut the parent's sockets.
    std::ignore = device_transport_.release();
    std::ignore = transport_.release();
    std::ignore = std::make_unique<decltype(neighbours_)>(std::move(neighbours_)).release();
  }
}

void Communicator::set_timeout(std::chrono::milliseconds timeout) {
  if (timeout.count() <= 0) {
    throw std::invalid_argument(
        error_text("group", "the timeout must be positive, got ", timeout.count(), " ms."));
  }
  // Long enough to mean "never", and short enough to add to a clock.
  timeout_ = std::min<std::chrono::milliseconds>(timeout, std::chrono::years(10));
}

bool Communicator::shares_memory_among(const std::vector<int>& ranks) const {
  return std::ranges::all_of(ranks, [&](int rank) { return hosts_[rank] == hosts_[ranks[0]]; });
}

void Communicator::lend_device_transport(c10::DeviceType type,
                                         std::unique_ptr<DeviceTransport> transport) {
  lent_transports_[type] = std::move(transport);
}

void Communicator::connect_device(const Site& site, at::Device device) {
  if (size_ == 1 || device.is_cpu() || device == connected_device_) {
    return;
  }
  DeviceTransportFactory factory;
  std::string way = "through the host";
  prepare(site, [&] {
    if (device_transport_) {
      throw Error(error_text(site.operation, "rank ", rank_, " has used ", connected_device_,
                             " and now ", device,
                             " in one group. Give each rank one accelerator."));
    }
    if (environment("SHARDINE_THROUGH_HOST").value_or("0") == "0") {
      factory = device_transport_factory(device.type());
      way = lent_transports_.contains(device.type()) ? "with the program's backend" : way;
      way = factory ? "with Shardine's plugin" : way;
    }
  });
  if (const Difference difference = first_difference(agree(site, way)); difference.rank != 0) {
    refuse(error_text(site.operation, "rank 0 would send tensors ", difference.first, ", and rank ",
                      difference.rank, " ", difference.theirs,
                      ". Use the same build, and the same SHARDINE_THROUGH_HOST, on all."));
  }
  if (factory) {
    device_transport_ = factory(*this, site, device);
  } else {
    device_transport_ = way.ends_with("host") ? make_host_copy_transport(*transport_)
                                              : std::move(lent_transports_[device.type()]);
  }
  connected_device_ = device;
}

std::vector<at::Tensor> Communicator::post_header(const Site& site, const at::Tensor& header) {
  std::vector<at::Tensor> headers(size_, header);
  post(site, [&](Transfer& transfer) {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) {
        headers[peer] = host_bytes(sizeof(Header));
        transfer.sends.push_back({peer, header});
        transfer.receives.push_back({peer, headers[peer]});
      }
    }
  });
  ++agreements_;
  return headers;
}

void Communicator::check_agreement(const Site& site, const std::vector<at::Tensor>& headers) {
  for (size_t rank = 0; rank < headers.size(); ++rank) {
    if (const Header& header = header_in(headers[rank]); header.failed != 0) {
      ++shared_errors_;
      throw PeerError(error_text(site.operation, "rank ", rank, " failed in ", header.site.data(),
                                 ": ", header.body.data()));
    }
  }
  const Header& first = header_in(headers[0]);
  for (size_t rank = 1; rank < headers.size(); ++rank) {
    if (const Header& header = header_in(headers[rank]); header.topic != first.topic) {
      refuse(error_text(site.operation, "ranks disagree: rank 0 is in ", first.site.data(),
                        "; rank ", rank, " is in ", header.site.data(),
                        ". Every rank must make the same collective calls in the same order."));
    }
  }
}

void Communicator::refuse(const std::string& text) {
  ++shared_errors_;
  throw Error(text);
}

std::vector<at::Tensor> Communicator::exchange_long_bodies(const Site& site,
                                                           const std::vector<at::Tensor>& headers,
                                                           std::string_view own) {
  std::vector<at::Tensor> bodies(size_);
  if (std::ranges::all_of(headers,
                          [](const auto& bytes) { return header_in(bytes).holds_body(); })) {
    return bodies;
  }
  wait(site, post(site, [&](Transfer& transfer) {
         for (int rank = 0; rank < size_; ++rank) {
           if (const Header& header = header_in(headers[rank]); !header.holds_body()) {
             bodies[rank] = host_bytes(header.body_size);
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
  const at::Tensor own = make_header(site, body, /*failed=*/false);
  std::vector<at::Tensor> headers;
  for (bool is_void = true; is_void;) {
    headers = post_header(site, own);
    wait(site, last_ticket_);
    last_headers_ = headers;
    // See Note [Offers].
    is_void = std::ranges::any_of(headers, is_offer) && !std::ranges::all_of(headers, is_offer) &&
              std::ranges::none_of(headers, has_failed);
    if (is_void && is_offer(own)) {
      return offers_in(headers);
    }
  }
  check_agreement(site, headers);

  const std::vector<at::Tensor> long_bodies = exchange_long_bodies(site, headers, body);

  std::vector<std::string> bodies;
  bodies.reserve(size_);
  for (int rank = 0; rank < size_; ++rank) {
    const Header& header = header_in(headers[rank]);
    const void* data =
        header.holds_body() ? header.body.data() : long_bodies[rank].const_data_ptr();
    bodies.emplace_back(static_cast<const char*>(data), header.body_size);
  }
  return bodies;
}

void Communicator::fail(const Site& site, std::string_view cause) noexcept {
  ++shared_errors_;
  try {
    post_header(site, make_header(site, cause, /*failed=*/true));
    transport_->summon(agreements_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The group is broken, which the others learn without a message.
  }
}

void Communicator::prepare(const Site& site, c10::function_ref<void()> work) {
  try {
    work();
  } catch (const std::exception& error) {
    fail(site, summary_of(error));
    throw;
  }
}

Transport::Ticket Communicator::post(const Site& site, c10::function_ref<void(Transfer&)> plan) {
  await(site, [&](Clock::time_point deadline) {
    Transfer transfer;
    plan(transfer);
    add_to(Count::kBytesSent, bytes_in(transfer.sends));
    add_to(Count::kBytesReceived, bytes_in(transfer.receives));
    Transfer on_device;
    for (const auto messages : {&Transfer::sends, &Transfer::receives}) {
      std::erase_if(transfer.*messages, [&](const Message& message) {
        const bool is_empty = message.bytes.numel() == 0;
        if (!is_empty && !message.bytes.is_cpu()) {
          (on_device.*messages).push_back(message);
        }
        return is_empty || !message.bytes.is_cpu();
      });
    }
    last_ticket_ = transport_->post(std::move(transfer));
    if (!on_device.sends.empty() || !on_device.receives.empty()) {
      device_transport_->post(on_device, deadline);
    }
  });
  return last_ticket_;
}

void Communicator::wait(const Site& site, Transport::Ticket ticket) {
  const ActivityScope waiting(Activity::kWait);
  await(site, [&](Clock::time_point deadline) { transport_->wait(ticket, deadline); });
}

void Communicator::await(const Site& site, c10::function_ref<void(Clock::time_point)> wait) {
  if (broken_) {
    throw PeerError(*broken_);
  }
  if (size_ > 1 && ::getpid() != process_) {
    throw Error(error_text(site.operation, "a forked child of rank ", rank_, " entered ",
                           site.text(), ". Only the rank's own process can use its group; give ",
                           "DataLoader workers a model that is not sharded."));
  }
  try {
    const PlainTensorScope plain;
    if (device_transport_) {
      device_transport_->check();
    }
    wait(Clock::now() + timeout_);
  } catch (const Unreachable& problem) {
    give_up(site, problem);
  } catch (const std::exception& error) {
    if (size_ > 1) {
      break_off(error_text(site.operation, "rank ", rank_, " failed in ", site.text(), ": ",
                           summary_of(error)));
    }
    throw;
  }
}

void Communicator::give_up(const Site& site, const Unreachable& problem) {
  // A neighbour that gave up first knows the first cause; this rank may only see its effect.
  std::optional<std::string> cause = neighbours_->cause();
  if (!cause) {
    // The rank that this one waits for may itself be waiting for one that is stopped.
    const bool is_late = std::string_view(problem.what()).starts_with("missed");
    const int peer = is_late ? neighbours_->stopped().value_or(problem.peer) : problem.peer;
    std::string seen = transport_->whereabouts(peer);
    if (seen.empty() && !last_headers_.empty()) {
      seen = header_in(last_headers_[peer]).site.data();
    }
    cause =
        error_text(site.operation, "rank ", peer, " ", problem.what(), " while rank ", rank_,
                   " waited for it in ", site.text(), ".",
                   seen.empty() ? "" : " It was last seen in " + seen + ".",
                   " The group cannot be used again; see that rank's output, and restart the job.");
  }
  break_off(*cause);
  throw PeerError(*cause);
}

void Communicator::break_off(const std::string& cause) {
  broken_ = cause;
  neighbours_->give_up(cause);
  transport_->close();
  if (device_transport_) {
    device_transport_->close();
  }
}

}  // namespace shardine::detail
