#include "comm/neighbours.h"

#include "base/serialize.h"
#include "comm/sockets.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <iterator>
#include <sstream>

namespace shardine::detail {
namespace {

constexpr int kQuietly = MSG_DONTWAIT | MSG_NOSIGNAL;

/// `struct pidfd_info`. From Linux 6.15 on, it has the status of a process that has been reaped.
struct ProcessInfo {
  static constexpr uint64_t kHasStatus = 1U << 3U;
  uint64_t mask = kHasStatus;
  std::array<uint32_t, 13> others{};
  int32_t status = 0;
};
constexpr auto kGetProcessInfo = _IOWR(0xFF, 11, ProcessInfo);

/// The status of a process that its parent has not reaped yet.
std::optional<int> status_of_zombie(pid_t process) {
  std::string line;
  std::getline(std::ifstream(c10::str("/proc/", process, "/stat")), line);
  // The state follows the program's name, which is in brackets and may hold any character.
  std::istringstream words(line.substr(line.rfind(')') + 1));
  const std::vector<std::string> fields(std::istream_iterator<std::string>(words), {});
  constexpr size_t kStatusField = 49;
  return fields.size() > kStatusField && fields[0] == "Z"
             ? std::optional(std::stoi(fields[kStatusField]))
             : std::nullopt;
}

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
    : token_(std::move(token)),
      rank_(rank),
      size_(size),
      listener_(listen_on_this_host(name, SOCK_SEQPACKET)) {}

Neighbours::~Neighbours() {
  for (const auto& [rank, peer] : peers_) {
    ::shutdown(peer.socket.get(), SHUT_WR);  // unlike close, this is not held up by forked children
  }
}

void Neighbours::connect(const std::vector<std::string>& names) {
  const std::string greeting = serialize(rank_) + token_;
  for (int rank = 0; rank < rank_; ++rank) {
    Descriptor socket = call_on_this_host(names[rank], SOCK_SEQPACKET);
    if (socket &&
        ::send(socket.get(), greeting.data(), greeting.size(), kQuietly) == std::ssize(greeting)) {
      add(rank, std::move(socket));
    }
  }
}

void Neighbours::accept() {
  while (Descriptor socket = accept_caller(listener_)) {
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

std::optional<int> Neighbours::exit_status(int rank) const {
  const auto found = peers_.find(rank);
  if (found == peers_.end()) {
    return std::nullopt;
  }
  ProcessInfo info;
  if (::ioctl(found->second.process.get(), kGetProcessInfo, &info) == 0 &&
      (info.mask & ProcessInfo::kHasStatus) != 0) {
    return info.status;
  }
  return status_of_zombie(found->second.pid);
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
