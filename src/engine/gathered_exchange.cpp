// Note [Gathering on request]
// Within a pass, ranks meet whenever one needs something. Each says which wholes it wants and which
// gradients it has ready, and then all post the same transfers. A rank that is through keeps coming
// to these meetings until all are. So graphs may differ between ranks, as they do when a loss
// leaves a unit out on some, and nobody waits for a transfer that another has not posted.

#include "comm/message_reducer.h"
#include "device/memory.h"
#include "engine/edits.h"
#include "engine/exchange.h"

#include <algorithm>
#include <cstring>

namespace shardine::detail {
namespace {

struct Request {
  bool is_through = false;
  std::vector<uint64_t> wanted;
  std::string announcement;
  std::string body;

  [[nodiscard]] std::string packed() const {
    return join_parts({is_through ? "1" : "", pack(wanted), announcement, body});
  }
  static Request unpacked(std::string_view bytes) {
    std::vector<std::string> parts = split_parts(bytes);
    return {.is_through = !parts[0].empty(),
            .wanted = unpack<uint64_t>(parts[1]),
            .announcement = std::move(parts[2]),
            .body = std::move(parts[3])};
  }
};

class GatheredExchange final : public Exchange {
 public:
  GatheredExchange(Communicator& communicator, const Registry& registry)
      : communicator_(communicator), registry_(registry), reducer_(communicator) {}

  void place(const Site& /*site*/, const Parameters& parameters) override {
    for (const auto& parameter : parameters) {
      parameter->place();
    }
  }

  std::vector<std::string> open_backward(const Site& site, std::string_view body) override {
    return communicator_.meet(site, body);
  }

  void offer(Reduction reduction) override { reducer_.offer(std::move(reduction)); }

  void fetch(const Site& site, const Parameters& needed, const Parameters& next) override {
    Parameters wanted = needed;
    wanted.insert(wanted.end(), next.begin(), next.end());
    free_all_but(wanted);

    Request request;
    for (const auto& parameter : wanted) {
      if (!parameter->cut().is_replicated() && !parameter->arrival && parameter->id != 0 &&
          std::ranges::find(request.wanted, parameter->id) == request.wanted.end()) {
        parameter->memory = host_bytes(parameter->whole_bytes());
        request.wanted.push_back(parameter->id);
        present_.push_back(parameter);
      }
    }
    if (!request.wanted.empty() || !reducer_.announcement().empty()) {
      serve(site, std::move(request));
    }
    for (const auto& parameter : needed) {
      communicator_.wait(site, parameter->arrival.value_or(0));
    }
  }

  std::vector<std::string> close(const Site& site, std::string_view body) override {
    std::vector<Request> requests;
    do {
      requests = serve(
          site, {.is_through = true, .wanted = {}, .announcement = {}, .body = std::string(body)});
    } while (!std::ranges::all_of(requests, &Request::is_through));
    reducer_.finish(site);
    std::vector<std::string> bodies;
    bodies.reserve(requests.size());
    for (Request& request : requests) {
      bodies.push_back(std::move(request.body));
    }
    return bodies;
  }

  void abandon() override { reducer_.abandon(); }

  void watch(const Parameters& parameters) override {
    for (const auto& parameter : parameters) {
      if (parameter->arrival && !parameter->gathered_digest) {
        parameter->gathered_digest = digest_of(parameter->memory);
      }
    }
  }

  void inspect(const Parameters& parameters) override {
    for (const auto& parameter : parameters) {
      if (parameter->arrival && parameter->gathered_digest) {
        parameter->is_edited = digest_of(parameter->memory) != parameter->gathered_digest;
      }
    }
  }

  Parameters edited() override {
    Parameters edited;
    for (const auto& entry : present_) {
      if (auto parameter = entry.lock(); parameter && parameter->is_edited) {
        edited.push_back(std::move(parameter));
      }
    }
    return edited;
  }

  void end_pass() override {
    for (const auto& parameter : edited()) {
      parameter->is_edited = false;
      parameter->is_kept = false;
      parameter->arrival.reset();
    }
    free_all_but({});
  }

 private:
  std::vector<Request> serve(const Site& site, Request own) {
    own.announcement = reducer_.announcement();
    std::vector<Request> requests;
    for (const std::string& body : communicator_.meet(site, own.packed())) {
      requests.push_back(Request::unpacked(body));
    }
    // One transfer each, so that a unit need not wait for the one that is prefetched behind it.
    const int rank = communicator_.rank();
    size_t longest = 0;
    for (const Request& request : requests) {
      longest = std::max(longest, request.wanted.size());
    }
    for (size_t index = 0; index < longest; ++index) {
      const auto ticket =
          communicator_.post(site, [&](Transfer& transfer) { plan(requests, index, transfer); });
      if (index < requests[rank].wanted.size()) {
        registry_.at(requests[rank].wanted[index])->arrival = ticket;
      }
    }
    std::vector<std::string_view> announcements;
    announcements.reserve(requests.size());
    for (const Request& request : requests) {
      announcements.emplace_back(request.announcement);
    }
    reducer_.advance(site, announcements);
    return requests;
  }

  /// Plans the transfer of each rank's wish number `index`.
  void plan(const std::vector<Request>& requests, size_t index, Transfer& transfer) const {
    for (int asker = 0; asker < communicator_.size(); ++asker) {
      if (index >= requests[asker].wanted.size()) {
        continue;
      }
      const auto parameter = registry_.at(requests[asker].wanted[index]);
      if (asker == communicator_.rank()) {
        plan_receipt(*parameter, transfer);
      } else {
        transfer.sends.push_back({asker, parameter->rows()});
      }
    }
  }

  void plan_receipt(Parameter& parameter, Transfer& transfer) const {
    parameter.gathered_digest.reset();
    for (int owner = 0; owner < communicator_.size(); ++owner) {
      const Range range = parameter.bytes(owner);
      const at::Tensor rows = parameter.memory.narrow(0, range.begin, range.size);
      if (owner == communicator_.rank()) {
        rows.copy_(parameter.rows());
      } else {
        transfer.receives.push_back({owner, rows});
      }
    }
  }

  void free_all_but(const Parameters& wanted) {
    std::erase_if(present_, [&](const std::weak_ptr<Parameter>& entry) {
      const auto parameter = entry.lock();
      if (!parameter) {
        return true;
      }
      const bool is_needed = parameter->is_held() || parameter->is_pinned() || parameter->is_kept ||
                             parameter->is_edited ||
                             std::ranges::find(wanted, parameter) != wanted.end();
      if (is_needed && parameter->arrival) {
        return false;
      }
      parameter->arrival.reset();
      parameter->memory.reset();
      return true;
    });
  }

  Communicator& communicator_;
  const Registry& registry_;
  MessageReducer reducer_;
  std::vector<std::weak_ptr<Parameter>> present_;  ///< those with memory
};

}  // namespace

std::unique_ptr<Exchange> make_gathered_exchange(Communicator& communicator,
                                                 const Registry& registry) {
  return std::make_unique<GatheredExchange>(communicator, registry);
}

}  // namespace shardine::detail
