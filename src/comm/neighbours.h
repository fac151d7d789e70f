#pragma once

#include "base/descriptor.h"

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace shardine::detail {

/// The ranks on this host, each behind a Unix socket and a pidfd.
///
/// Who is a neighbour is found by trying to connect. The sockets are in the abstract namespace, so
/// they leave no file. A socket alone cannot tell that a rank died, since its forked children keep
/// it open; the pidfd can.
///
/// Any process can list the sockets' names. So a name is published only once it is bound, and a
/// caller counts as a rank only if it brings the group's token.
class Neighbours {
 public:
  /// Starts to listen under `name`. Only the ranks of this group know the `token`.
  Neighbours(const std::string& name, std::string token, int rank, int size);
  Neighbours(const Neighbours&) = delete;
  Neighbours& operator=(const Neighbours&) = delete;
  ~Neighbours();

  /// Call once every rank listens, with their names by rank.
  void connect(const std::vector<std::string>& names);
  /// Call once every rank has connected.
  void accept();
  /// This rank and its neighbours, in order.
  [[nodiscard]] std::vector<int> ranks() const;

  /// Whether a rank is a neighbour, and has ended or left the group.
  [[nodiscard]] bool is_gone(int rank) const;
  /// As `waitpid` gives it, if that rank is a neighbour that has ended and the kernel tells.
  [[nodiscard]] std::optional<int> exit_status(int rank) const;

  void send(const Descriptor& file, int rank) const;
  /// A file that `rank` has already sent.
  [[nodiscard]] Descriptor receive(int rank) const;

 private:
  struct Peer {
    Descriptor socket;
    Descriptor process;
    pid_t pid;
  };
  void add(int rank, Descriptor socket);

  std::string token_;
  int rank_;
  int size_;
  Descriptor listener_;
  std::map<int, Peer> peers_;
};

}  // namespace shardine::detail
