#include "frontend/launch/job_store.h"

#include "base/descriptor.h"
#include "comm/connect.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace shardine::detail {
namespace {

/// Ranks that turn out to be on several hosts should hear so soon.
constexpr std::chrono::milliseconds kPatienceForAssumedHost = std::chrono::minutes(1);

/// torch's store would listen on every interface.
Descriptor listen_on_loopback(int port) {
  Descriptor socket(checked(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "make a socket"));
  const int on = 1;
  checked(::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)), "reuse a port");
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(port);
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  const std::string action = c10::str("listen on port ", port, " (MASTER_PORT picks another)");
  checked(::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)),
          action.c_str());
  checked(::listen(socket.get(), SOMAXCONN), action.c_str());
  return socket;
}

c10::intrusive_ptr<c10d::Store> reach_store(const Job& job, std::chrono::milliseconds timeout) {
  if (job.size == 1) {
    return c10::make_intrusive<c10d::HashStore>();
  }
  if (!job.store_file.empty()) {
    return c10::make_intrusive<c10d::FileStore>(job.store_file, job.size);
  }
  c10d::TCPStoreOptions options;
  options.port = static_cast<uint16_t>(job.port);
  options.isServer = job.serves_store;
  options.waitWorkers = false;
  options.timeout = timeout;
  if (job.serves_store && job.is_on_one_host) {
    options.masterListenFd = listen_on_loopback(job.port).release();
  }
  // Under the job's name, so that two jobs which got one port do not take each other's ranks.
  return c10::make_intrusive<c10d::PrefixStore>(
      job.name, c10::make_intrusive<c10d::TCPStore>(job.host, options));
}

}  // namespace

c10::intrusive_ptr<c10d::Store> open_store(const Job& job, std::chrono::milliseconds timeout) {
  const auto patience = job.is_host_assumed ? std::min(timeout, kPatienceForAssumedHost) : timeout;
  try {
    auto store = fresh_store(reach_store(job, patience), {job.rank, job.size, patience});
    store->setTimeout(timeout);
    return store;
  } catch (const std::exception& error) {
    if (!job.is_host_assumed) {
      throw;
    }
    throw Error(error_text("launch", "the ranks cannot find each other on this host. If they are ",
                           "on several, set MASTER_ADDR to the host of rank 0, on every rank. ",
                           summary_of(error)));
  }
}

}  // namespace shardine::detail
