#include "comm/neighbours.h"

#include "base/serialize.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <fstream>

namespace shardine::detail {
namespace {

constexpr int kQuietly = MSG_DONTWAIT | MSG_NOSIGNAL;

Descriptor make_socket() {
  return Descriptor(checked(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                            "make a Unix socket"));
}

struct SocketName {
  explicit SocketName(const std::string& suffix) {
    const std::string name = c10::str('\0', "shardine-", suffix);
    address.sun_family = AF_UNIX;
    size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) +
                                  name.copy(address.sun_path, sizeof(address.sun_path)));
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address{};
  socklen_t size = 0;
};

/// One byte, with room for one descriptor beside it.
struct FilePacket {
  FilePacket() {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }
  char byte = 0;
  iovec part{.iov_base = &byte, .iov_len = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

Neighbours::Neighbours(const std::string& name, std::string token, int rank, int size)
    : token_(std::move(token)), rank_(rank), size_(size), listener_(make_socket()) {
  const SocketName address(name);
  checked(::bind(listener_.get(), address.get(), address.size), "bind a Unix socket");
  checked(::listen(listener_.get(), SOMAXCONN), "listen on a Unix socket");
}

Neighbours::~Neighbours() {
  for (const auto& [rank, peer] : peers_) {
    ::shutdown(peer.socket.get(), SHUT_WR);  // unlike close, this is not held up by forked children
  }
}

void Neighbours::connect(const std::vector<std::string>& names) {
  const std::string greeting = serialize(rank_) + token_;
  for (int rank = 0; rank < rank_; ++rank) {
    Descriptor socket = make_socket();
    const SocketName name(names[rank]);
    if (::connect(socket.get(), name.get(), name.size) == 0 &&
        ::send(socket.get(), greeting.data(), greeting.size(), kQuietly) == std::ssize(greeting)) {
      add(rank, std::move(socket));
    }
  }
}

void Neighbours::accept() {
  while (Descriptor socket{::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
    std::string greeting(sizeof(int) + token_.size(), '\0');
    const bool has_token = ::recv(socket.get(), greeting.data(), greeting.size(), MSG_DONTWAIT) ==
                               std::ssize(greeting) &&
                           greeting.ends_with(token_);
    if (const int rank = deserialize<int>(greeting); has_token && rank > rank_ && rank < size_) {
      add(rank, std::move(socket));
    }
  }
  listener_ = Descriptor();
}

void Neighbours::add(int rank, Descriptor socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  checked(::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size), "identify a rank");
  if (peer.uid == ::geteuid()) {
    // Before Linux 5.3, or across PID namespaces, there is no pidfd and the socket has to do.
    Descriptor process(static_cast<int>(::syscall(SYS_pidfd_open, peer.pid, 0)));
    peers_.emplace(
        rank, Peer{.socket = std::move(socket), .process = std::move(process), .pid = peer.pid});
  }
}

std::vector<int> Neighbours::ranks() const {
  std::vector<int> ranks{rank_};
  for (const auto& [rank, peer] : peers_) {
    ranks.push_back(rank);
  }
  std::ranges::sort(ranks);
  return ranks;
}

bool Neighbours::is_gone(int rank) const {
  const auto found = peers_.find(rank);
  if (found == peers_.end()) {
    return false;
  }
  std::array<pollfd, 2> watched{
      {{found->second.socket.get(), POLLRDHUP, 0}, {found->second.process.get(), POLLIN, 0}}};
  return ::poll(watched.data(), watched.size(), 0) > 0;
}

std::optional<int> Neighbours::stopped() const {
  for (const auto& [rank, peer] : peers_) {
    std::string status;
    std::getline(std::ifstream(c10::str("/proc/", peer.pid, "/stat")), status);
    // The state follows the program's name, which is in brackets and may hold any character.
    const std::string_view rest = std::string_view(status).substr(status.rfind(')') + 1);
    if (rest.starts_with(" T") || rest.starts_with(" t")) {
      return rank;
    }
  }
  return std::nullopt;
}

void Neighbours::give_up(const std::string& cause) const {
  for (const auto& [rank, peer] : peers_) {
    ::send(peer.socket.get(), cause.data(), cause.size(), kQuietly);
    ::shutdown(peer.socket.get(), SHUT_WR);
  }
}

std::optional<std::string> Neighbours::cause() const {
  std::array<char, 4096> text{};
  for (const auto& [rank, peer] : peers_) {
    // A reset is reported before the packets that are still queued, and a file takes one packet.
    for (int attempt = 0; attempt < 3; ++attempt) {
      const ssize_t size = ::recv(peer.socket.get(), text.data(), text.size(), MSG_DONTWAIT);
      if (size > 1) {
        return std::string(text.data(), size);
      }
    }
  }
  return std::nullopt;
}

void Neighbours::send(const Descriptor& file, int rank) const {
  FilePacket packet;
  cmsghdr* control = CMSG_FIRSTHDR(&packet.header);
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  control->cmsg_len = CMSG_LEN(sizeof(int));
  const int fd = file.get();
  std::memcpy(CMSG_DATA(control), &fd, sizeof(fd));
  // A rank that is gone is reported, by name, at the next agreement.
  if (::sendmsg(peers_.at(rank).socket.get(), &packet.header, kQuietly) < 0 && !is_gone(rank)) {
    checked(-1, "pass shared memory to a rank");
  }
}

Descriptor Neighbours::receive(int rank) const {
  FilePacket packet;
  checked(::recvmsg(peers_.at(rank).socket.get(), &packet.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC),
          "receive shared memory");
  const cmsghdr* control = CMSG_FIRSTHDR(&packet.header);
  if (control == nullptr) {
    throw Error(error_text("system", "rank ", rank, "'s shared memory did not arrive. ",
                           "Raise the limit on open files (ulimit -n)."));
  }
  int fd = -1;
  std::memcpy(&fd, CMSG_DATA(control), sizeof(fd));
  return Descriptor(fd);
}

}  // namespace shardine::detail
