#include "checkpoint/stages.h"

#include "checkpoint/item.h"
#include "device/memory.h"

namespace shardine::detail {
namespace {

constexpr char kSucceeded = '+';
constexpr char kFailed = '!';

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
      outcome_(std::move(outcome)) {}

std::vector<std::string> Stages::share(c10::function_ref<std::string()> work) const {
  std::exception_ptr own_error;
  std::string body;
  try {
    body = kSucceeded + work();
  } catch (const Fault& fault) {
    const std::string text = c10::str(fault.what(), ". ", outcome_);
    body = kFailed + text;
    own_error = std::make_exception_ptr(Error(error_text(site_.operation, text)));
  } catch (const std::exception& error) {
    body = kFailed + summary_of(error);
    own_error = std::current_exception();
  }
  std::vector<std::string> bodies = group_.communicator().agree(site_, body);
  if (own_error) {
    std::rethrow_exception(own_error);
  }
  for (size_t rank = 0; rank < bodies.size(); ++rank) {
    const bool has_failed = bodies[rank][0] == kFailed;
    bodies[rank].erase(0, 1);
    if (has_failed) {
      throw PeerError(error_text(site_.operation, "rank ", rank, " failed: ", bodies[rank]));
    }
  }
  return bodies;
}

void Stages::run(c10::function_ref<void()> work) const {
  share([&] {
    work();
    return std::string();
  });
}

std::string Stages::run_on_first(c10::function_ref<std::string()> work) const {
  return std::move(share([&] { return rank() == 0 ? work() : std::string(); })[0]);
}

Path Stages::share_folder(const Path& target, const Path& made) const {
  const std::vector<std::string> parts = split_parts(run_on_first([&] {
    return join_parts({made.native(), made.lexically_relative(resolved(target)).native()});
  }));
  Path folder = parts[0];
  run([&] {
    // A link may lead elsewhere on this host. It is followed only now, and only if it must be,
    // since NFS caches that a path was not found.
    if (local_store().exists_now(folder)) {
      return;
    }
    folder = (resolved(target) / parts[1]).lexically_normal();
    if (!local_store().await(folder)) {
      throw Fault("rank ", rank(), " does not see ", parts[0],
                  ", which rank 0 has made. All ranks must share the file system");
    }
  });
  return folder;
}

void Stages::require_same(const std::string& lines) const {
  if (first_difference(share([&] { return std::to_string(hash_of(lines)); })).rank == 0) {
    return;
  }
  const Difference difference = first_difference(share([&] { return lines; }));
  const auto or_nothing = [](const std::string& line) { return line.empty() ? "no more" : line; };
  throw Error(error_text(site_.operation, "the ranks passed different state: rank 0 has ",
                         or_nothing(difference.first), " where rank ", difference.rank, " has ",
                         or_nothing(difference.theirs), ". ", outcome_));
}

std::vector<std::string> Stages::gather(std::string own) const {
  const std::vector<std::string> sizes = share([&] { return std::to_string(own.size()); });
  Communicator& communicator = group_.communicator();
  std::vector<at::Tensor> received;
  if (size() > 1) {
    communicator.wait(site_, communicator.post(site_, [&](Transfer& transfer) {
      if (rank() != 0) {
        transfer.sends.push_back({0, host_bytes(own.size())});
        own.copy(static_cast<char*>(transfer.sends[0].bytes.mutable_data_ptr()), own.size());
      }
      for (int peer = 1; rank() == 0 && peer < size(); ++peer) {
        transfer.receives.push_back(
            {peer, received.emplace_back(host_bytes(std::stoull(sizes[peer])))});
      }
    }));
  }
  std::vector<std::string> all;
  all.push_back(std::move(own));
  for (const at::Tensor& bytes : received) {
    all.emplace_back(bytes_in(bytes));
  }
  return all;
}

}  // namespace shardine::detail
