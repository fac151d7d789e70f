#include "comm/sockets.h"

#include "base/environment.h"
#include "base/serialize.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstddef>
#include <mutex>
#include <set>

namespace shardine::detail {
namespace {

constexpr timeval kPatienceForCall{.tv_sec = 30, .tv_usec = 0};

/// A socket's address, as the bytes of a `sockaddr`.
class Address {
 public:
  explicit Address(std::string_view bytes)
      : size_(static_cast<socklen_t>(
            bytes.copy(reinterpret_cast<char*>(&storage_), sizeof(storage_)))) {}
  Address(const sockaddr* address, size_t size)
      : Address(std::string_view(reinterpret_cast<const char*>(address), size)) {}

  static Address on_this_host(const std::string& name) {
    return Address(serialize<sa_family_t>(AF_UNIX) + '\0' + "shardine-" + name);
  }

  [[nodiscard]] int family() const { return storage_.ss_family; }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  [[nodiscard]] socklen_t size() const { return size_; }
  [[nodiscard]] std::string text() const {
    std::array<char, NI_MAXHOST> host{};
    ::getnameinfo(get(), size_, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
    return host.data();
  }

 private:
  sockaddr_storage storage_{};
  socklen_t size_;
};

Descriptor open_socket(const Address& address, int type) {
  return Descriptor(checked(::socket(address.family(), type | SOCK_CLOEXEC, 0), "make a socket"));
}

/// Empty if this host does not have that address.
Descriptor listen_at(const Address& address, int type) {
  Descriptor socket(::socket(address.family(), type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket || ::bind(socket.get(), address.get(), address.size()) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    return {};
  }
  return socket;
}

std::vector<Address> addresses_of_interface(const std::string& name) {
  ifaddrs* first = nullptr;
  checked(::getifaddrs(&first), "list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, ::freeifaddrs);
  std::vector<Address> addresses;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    const int family = each->ifa_addr != nullptr ? each->ifa_addr->sa_family : AF_UNSPEC;
    if (each->ifa_name == name && (family == AF_INET || family == AF_INET6)) {
      addresses.emplace_back(each->ifa_addr,
                             family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
    }
  }
  return addresses;
}

std::vector<Address> addresses_of_host() {
  std::array<char, NI_MAXHOST> name{};
  checked(::gethostname(name.data(), name.size() - 1), "get the host's name");
  addrinfo wanted{};
  wanted.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  std::vector<Address> addresses;
  // Like torch, it falls back on loopback, which serves containers that share a network.
  if (::getaddrinfo(name.data(), nullptr, &wanted, &first) != 0) {
    return addresses_of_interface("lo");
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> list(first, ::freeaddrinfo);
  for (const addrinfo* each = first; each != nullptr; each = each->ai_next) {
    addresses.emplace_back(each->ai_addr, each->ai_addrlen);
  }
  return addresses;
}

bool can_open(int count) {
  std::vector<Descriptor> opened;
  while (std::ssize(opened) < count) {
    if (!opened.emplace_back(::eventfd(0, EFD_CLOEXEC))) {
      return errno != EMFILE && errno != ENFILE;
    }
  }
  return true;
}

/// The descriptors that a forked child closes at once.
class NotInherited {
 public:
  static NotInherited& all() {
    static auto* const instance = new NotInherited;  // a fork may come after static objects end
    return *instance;
  }

  void add(int descriptor) {
    [[maybe_unused]] static const int is_registered = ::pthread_atfork(
        [] { all().mutex_.lock(); }, [] { all().mutex_.unlock(); }, [] { all().close_in_child(); });
    const std::scoped_lock lock(mutex_);
    descriptors_.insert(descriptor);
  }
  void remove(int descriptor) {
    const std::scoped_lock lock(mutex_);
    descriptors_.erase(descriptor);
  }

 private:
  void close_in_child() {
    for (const int descriptor : descriptors_) {
      ::close(descriptor);
    }
    descriptors_.clear();
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::set<int> descriptors_;
};

}  // namespace

void reserve_descriptors(int count) {
  rlimit limit{};
  if (!can_open(count) && ::getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = std::min(limit.rlim_cur + count, limit.rlim_max);
    if (::setrlimit(RLIMIT_NOFILE, &limit) != 0 || !can_open(count)) {
      throw Error(error_text("system", "too many files are open to make ", count, " more ",
                             "connections. Raise the limit on open files (ulimit -n)."));
    }
  }
}

Descriptor listen_on_this_host(const std::string& name, int type) {
  Descriptor socket = listen_at(Address::on_this_host(name), type);
  checked(socket.get(), "listen on a Unix socket");
  return socket;
}

Descriptor call_on_this_host(const std::string& name, int type) {
  const Address address = Address::on_this_host(name);
  Descriptor socket = open_socket(address, type | SOCK_NONBLOCK);
  return ::connect(socket.get(), address.get(), address.size()) == 0 ? std::move(socket)
                                                                     : Descriptor();
}

NetworkListener listen_on_network() {
  const std::string interfaces = environment("GLOO_SOCKET_IFNAME").value_or("");
  const std::string name = interfaces.substr(0, interfaces.find(','));
  for (const Address& address : name.empty() ? addresses_of_host() : addresses_of_interface(name)) {
    if (Descriptor socket = listen_at(address, SOCK_STREAM)) {
      sockaddr_storage bound{};
      socklen_t size = sizeof(bound);
      checked(::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&bound), &size),
              "get a socket's port");
      return {std::move(socket), std::string(reinterpret_cast<const char*>(&bound), size)};
    }
  }
  throw Error(error_text("connect", "found no address to listen at for ",
                         name.empty() ? "this host's name" : "the interface '" + name + "'",
                         ". Set GLOO_SOCKET_IFNAME to the interface between the hosts."));
}

Descriptor call_over_network(const std::string& address) {
  const Address target(address);
  Descriptor socket = open_socket(target, SOCK_STREAM);
  ::setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &kPatienceForCall, sizeof(kPatienceForCall));
  int result = 0;
  do {
    result = ::connect(socket.get(), target.get(), target.size());
  } while (result != 0 && errno == EINTR);
  if (result != 0 && errno != EISCONN) {
    const std::string reason = std::generic_category().message(errno);
    throw Error(error_text("connect", "could not reach rank 0 at ", target.text(), ": ", reason,
                           ". Set GLOO_SOCKET_IFNAME to the interface between the hosts."));
  }
  return socket;
}

Descriptor accept_caller(const Descriptor& listener) {
  Descriptor socket(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (!socket && errno != EAGAIN && errno != ECONNABORTED && errno != EINTR) {
    checked(-1, "accept a rank's connection");
  }
  return socket;
}

MessageSocket::MessageSocket(Descriptor socket) : socket_(std::move(socket)) {
  const int on = 1;
  ::setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));  // Unix sockets decline
  NotInherited::all().add(socket_.get());
}

MessageSocket::~MessageSocket() { NotInherited::all().remove(socket_.get()); }

MessageSocket::Frame MessageSocket::frame(const std::string& message) {
  return std::make_shared<const std::string>(serialize(message));
}

void MessageSocket::send(Frame frame) {
  unsent_.push_back(std::move(frame));
  flush();
}

void MessageSocket::flush() {
  while (!unsent_.empty()) {
    const std::string_view rest = std::string_view(*unsent_.front()).substr(sent_);
    const ssize_t count =
        ::send(socket_.get(), rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) {
      return;
    }
    sent_ += count;
    if (count < 0 || count == std::ssize(rest)) {  // the next receive sees a broken connection
      unsent_.pop_front();
      sent_ = 0;
    }
  }
}

std::vector<std::string> MessageSocket::exchange() {
  flush();
  std::array<char, 16384> chunk;  // NOLINT(*-member-init)
  const ssize_t count = ::recv(socket_.get(), chunk.data(), chunk.size(), MSG_DONTWAIT);
  if (count <= 0) {
    is_closed_ = is_closed_ || count == 0 || (errno != EAGAIN && errno != EINTR);
    return {};
  }
  received_.append(chunk.data(), count);
  std::vector<std::string> messages;
  while (received_.size() >= sizeof(uint64_t) &&
         received_.size() - sizeof(uint64_t) >= deserialize<uint64_t>(received_)) {
    messages.push_back(deserialize<std::string>(received_));
    received_.erase(0, sizeof(uint64_t) + messages.back().size());
  }
  return messages;
}

pollfd MessageSocket::interest() const {
  return {.fd = is_closed_ ? -1 : socket_.get(),
          .events = static_cast<short>(unsent_.empty() ? POLLIN : POLLIN | POLLOUT),
          .revents = 0};
}

void MessageSocket::shut_down() const { ::shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace shardine::detail
