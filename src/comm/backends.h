#pragma once

// Note [Choosing a backend]
// A subgroup's collectives run on the program's own process group, if it has lent one with those
// ranks and a backend for the device. Gloo does not count as an accelerator's. Otherwise:
//
// - An accelerator gets a process group that the front end makes, or else the backend of its
//   plugin. Without either, and under `SHARDINE_THROUGH_HOST=1`, tensors go through the host.
// - The CPU gets a new Gloo group under `native`. Under `ordered` it uses Shardine's own
//   connection, and prefers that where some ranks share memory.

#include "comm/collectives.h"
#include "comm/subgroup.h"

#include <map>
#include <optional>
#include <vector>

namespace c10d {
class ProcessGroup;
}  // namespace c10d

namespace shardine::detail {

/// Finds or makes the `Collectives` of a group's subgroups.
class Backends {
 public:
  explicit Backends(Communicator& communicator);
  Backends(const Backends&) = delete;
  Backends& operator=(const Backends&) = delete;
  ~Backends();

  /// Where new backends rendezvous.
  void use_store(c10::intrusive_ptr<c10d::Store> store, bool is_on_one_host);
  /// All its `ranks`, which ascend, must lend it at the same point. The latest is preferred.
  void lend(std::vector<int> ranks, c10::intrusive_ptr<c10d::ProcessGroup> group);
  /// How the front end makes a backend for an accelerator.
  void use_factory(BackendFactory factory) { factory_ = std::move(factory); }

  /// An agreement, the first time for a device: reads and compares the settings.
  void prepare(const Site& site, at::Device device);
  /// It prepares, and is collective among the members the first time.
  std::shared_ptr<Collectives> of(const Site& site, const Subgroup& ranks, at::Device device);
  std::shared_ptr<Collectives> of_all(const Site& site, at::Device device);
  /// Whether tensors on the CPU are summed in the `ordered` form. False until that is prepared.
  [[nodiscard]] bool is_ordered_on_host() const;

  /// For `describe`: "through nccl (native)". Empty if none were made for that device.
  [[nodiscard]] std::string text(at::Device device) const;
  /// See `Backend`.
  void check() const;
  void abort();

 private:
  struct Settings;
  struct Loan;
  /// The members, and the type of device.
  using Key = std::pair<std::vector<int>, c10::DeviceType>;
  struct Choice {
    Collectives::Form form;
    std::shared_ptr<Backend> backend;
  };

  [[nodiscard]] c10::intrusive_ptr<c10d::ProcessGroup> lent(const Key& key) const;
  Choice choose_for_host(const std::vector<int>& ranks, const Settings& settings);
  Choice choose_for_accelerator(const std::vector<int>& ranks, at::Device device,
                                const Settings& settings);
  /// The one that was made before, or else that of the first factory that gives one.
  std::shared_ptr<Backend> made(const std::vector<int>& ranks, at::Device device,
                                const std::vector<BackendFactory>& factories);
  [[nodiscard]] int index_in(const std::vector<int>& ranks) const;

  Communicator& communicator_;
  c10::intrusive_ptr<c10d::Store> store_;
  bool is_on_one_host_ = false;
  BackendFactory factory_;
  std::optional<at::Device> accelerator_;
  std::map<c10::DeviceType, std::unique_ptr<Settings>> settings_;
  std::vector<Loan> loans_;  ///< the latest first
  std::map<Key, std::shared_ptr<Backend>> made_;
  std::map<Key, std::shared_ptr<Collectives>> chosen_;
};

}  // namespace shardine::detail
