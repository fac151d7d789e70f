#include "checkpoint/stages.h"

#include "checkpoint/item.h"
#include "comm/thread_guard.h"
#include "device/memory.h"

#include <algorithm>

namespace shardine::detail {
namespace {

/// How a stage ended on one rank.
struct StageResult {
  std::optional<std::string> error = {};
  std::string bytes = {};

  static auto fields(auto& self) { return std::tie(self.error, self.bytes); }
};

struct SharedFolder {
  std::string on_first_rank;
  std::string relative_to_target;

  static auto fields(auto& self) { return std::tie(self.on_first_rank, self.relative_to_target); }
};

/// Ranks may spell one path in several ways.
std::string spelled_alike(const Path& path) {
  try {
    return (absolute_path(path) / "").lexically_normal().parent_path();
  } catch (const Fault&) {
    return path;  // the first stage refuses it
  }
}

}  // namespace

Stages::Stages(Group group, const char* operation, const Path& path, std::string outcome)
    : group_(std::move(group)),
      site_{operation, c10::str("the ", operation, " of '", spelled_alike(path), "'")},
      outcome_(std::move(outcome)) {
  if (size() > 1 && !group_.communicator().has_peers()) {
    throw Error(error_text(operation,
                           "the `fake` backend has no other ranks to read or write their ",
                           "shards. Leave out checkpoints and exports in such a run."));
  }
}

Stages Stages::of_load(Group group, const Path& path) {
  Stages stages(std::move(group), "load", path, "Nothing was loaded.");
  stages.site_.kind = Site::Kind::kIndependent;
  return stages;
}

std::vector<std::string> Stages::share_bytes(c10::function_ref<std::string()> work) const {
  std::exception_ptr own_error;
  StageResult own;
  try {
    own.bytes = work();
  } catch (const Fault& fault) {
    own.error = c10::str(fault.what(), ". ", outcome_);
    own_error = std::make_exception_ptr(Error(error_text(site_.operation, *own.error)));
  } catch (const std::exception& error) {
    own.error = summary_of(error);
    own_error = std::current_exception();
  }
  std::vector<StageResult> results = group_.communicator().agree(site_, own);
  if (own_error) {
    std::rethrow_exception(own_error);
  }
  std::vector<std::string> all;
  for (size_t rank = 0; rank < results.size(); ++rank) {
    if (const std::optional<std::string>& error = results[rank].error) {
      throw PeerError(error_text(site_.operation, "rank ", rank, " failed: ", *error));
    }
    all.push_back(std::move(results[rank].bytes));
  }
  return all;
}

void Stages::run(c10::function_ref<void()> work) const {
  share_bytes([&] {
    work();
    return std::string();
  });
}

Path Stages::share_folder(const Path& target, const Path& made) const {
  const SharedFolder shared =
      run_on_first([&] { return SharedFolder{made, made.lexically_relative(resolved(target))}; });
  Path folder = shared.on_first_rank;
  run([&] {
    // A link may lead elsewhere on this host. It is followed only now, and only if it must be,
    // since NFS caches that a path was not found.
    if (store_of(folder).exists_now(folder)) {
      return;
    }
    folder = (resolved(target) / shared.relative_to_target).lexically_normal();
    if (!store_of(folder).await(folder)) {
      throw Fault("rank ", rank(), " does not see ", shared.on_first_rank,
                  ", which rank 0 has made. All ranks must share the file system");
    }
  });
  return folder;
}

void Stages::require_same(const std::string& lines) const {
  const std::vector<uint64_t> hashes = share([&] { return hash_of(lines); });
  if (std::ranges::count(hashes, hashes[0]) == size()) {
    return;
  }
  const Difference difference = first_difference(share([&] { return lines; }));
  const auto or_nothing = [](const std::string& line) { return line.empty() ? "no more" : line; };
  throw Error(error_text(site_.operation, "the ranks passed different state: rank 0 has ",
                         or_nothing(difference.first), " where rank ", difference.rank, " has ",
                         or_nothing(difference.theirs), ". ", outcome_));
}

std::vector<std::string> Stages::gather_bytes(std::string own) const {
  Communicator& communicator = group_.communicator();
  const ThreadGuard::Turn turn(communicator.threads(), site_);
  const std::vector<size_t> sizes = share([&] { return own.size(); });
  std::vector<at::Tensor> received;
  if (size() > 1) {
    communicator.wait(site_, communicator.post(site_, [&](Transfer& transfer) {
      if (rank() != 0) {
        transfer.sends.push_back({0, host_bytes(own.size())});
        own.copy(static_cast<char*>(transfer.sends[0].bytes.mutable_data_ptr()), own.size());
      }
      for (int peer = 1; rank() == 0 && peer < size(); ++peer) {
        transfer.receives.push_back({peer, received.emplace_back(host_bytes(sizes[peer]))});
      }
    }));
  }
  std::vector<std::string> all;
  if (rank() == 0) {
    all.push_back(std::move(own));
  }
  for (const at::Tensor& bytes : received) {
    all.emplace_back(bytes_in(bytes));
  }
  return all;
}

}  // namespace shardine::detail
