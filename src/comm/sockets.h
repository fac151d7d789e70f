#pragma once

// The stream sockets that monitors talk through.

#include "base/descriptor.h"

#include <poll.h>

#include <chrono>
#include <deque>
#include <memory>
#include <string>
#include <vector>

namespace shardine::detail {

/// Throws unless this process may open so many more files. It raises its soft limit if need be.
void reserve_descriptors(int count);

/// A Unix socket of this type in the abstract namespace, where it leaves no file.
Descriptor listen_on_this_host(const std::string& name, int type);
/// Empty if nobody on this host listens under that name.
Descriptor call_on_this_host(const std::string& name, int type);

struct NetworkListener {
  Descriptor socket;
  std::string address;  ///< for `call_over_network`
};

/// Listens where Gloo would: on the first interface of `GLOO_SOCKET_IFNAME`, or else at the address
/// of the host's name.
NetworkListener listen_on_network();
Descriptor call_over_network(const std::string& address);

/// Empty if no caller is waiting.
Descriptor accept_caller(const Descriptor& listener);

/// Messages over a stream socket. No call waits. A forked child does not inherit the socket, so the
/// other end sees it close when this process dies.
class MessageSocket {
 public:
  explicit MessageSocket(Descriptor socket);
  MessageSocket(const MessageSocket&) = delete;
  MessageSocket& operator=(const MessageSocket&) = delete;
  ~MessageSocket();

  /// A message as it travels. Many sockets may share one.
  using Frame = std::shared_ptr<const std::string>;
  static Frame frame(const std::string& message);

  void send(Frame frame);
  /// Sends what is left to send, and returns the messages that have arrived in full.
  std::vector<std::string> exchange();
  /// For `poll`: when `exchange` has something to do.
  [[nodiscard]] pollfd interest() const;
  [[nodiscard]] size_t incomplete_bytes() const { return received_.size(); }
  /// Whether `exchange` has seen the end of the stream.
  [[nodiscard]] bool is_closed() const { return is_closed_; }
  /// Ends the stream for both sides. Any thread may call.
  void shut_down() const;

 private:
  void flush();

  Descriptor socket_;
  std::deque<Frame> unsent_;
  size_t sent_ = 0;  ///< of the first frame
  std::string received_;
  bool is_closed_ = false;
};

}  // namespace shardine::detail
