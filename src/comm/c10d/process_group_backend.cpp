#include "comm/c10d/process_group_backend.h"

#include "comm/c10d/gloo_transport.h"
#include "comm/communicator.h"
#include "comm/monitor.h"
#include "compat/gloo_backend.h"
#include "compat/process_group.h"

#include <algorithm>
#include <future>
#include <thread>

namespace shardine::detail {
namespace {

constexpr std::chrono::milliseconds kPollInterval{50};

class ProcessGroupBackend final : public Backend {
 public:
  ProcessGroupBackend(Communicator& communicator, c10::intrusive_ptr<c10d::ProcessGroup> group,
                      c10::DeviceType type, bool is_ours)
      : communicator_(communicator), group_(std::move(group)), type_(type), is_ours_(is_ours) {
    if (type != c10::kCPU) {  // a kernel that waits for a dead rank never ends
      abort_on_loss_ = communicator.monitor().on_loss([this] { abort(); });
    }
  }

  ~ProcessGroupBackend() override {
    abort_on_loss_.reset();
    if (is_ours_ && type_ != c10::kCPU && !is_aborted_) {
      try {
        group_->shutdown();
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
        // The device is gone already, as it may be at exit.
      }
    }
  }

  [[nodiscard]] std::string name() const override { return backend_name(*group_, type_); }

  Unfinished all_gather(const at::Tensor& rows, const at::Tensor& own) override {
    return follow(all_gather_single(*group_, rows, own, options<c10d::AllgatherOptions>()));
  }

  Unfinished all_to_all(const at::Tensor& received_rows, const at::Tensor& sent_rows) override {
    return follow(
        all_to_all_single(*group_, received_rows, sent_rows, options<c10d::AllToAllOptions>()));
  }

  Unfinished broadcast(const at::Tensor& tensor, int from) override {
    std::vector<at::Tensor> tensors{tensor};
    auto from_root = options<c10d::BroadcastOptions>();
    from_root.rootRank = from;
    return follow(group_->broadcast(tensors, from_root));
  }

  Unfinished reduce_scatter(const at::Tensor& own, const at::Tensor& rows) override {
    return follow(reduce_scatter_single(*group_, own, rows, options<c10d::ReduceScatterOptions>()));
  }

  Unfinished all_reduce(const at::Tensor& tensor) override {
    std::vector<at::Tensor> tensors{tensor};
    return follow(group_->allreduce(tensors, options<c10d::AllreduceOptions>()));
  }

  void abort() override {
    if (is_aborted_.exchange(true)) {
      return;
    }
    if (type_ != c10::kCPU) {
      group_->abort();
    } else {
      // Gloo cannot abort a collective, and its destructor would wait for one until the timeout.
      // That holds for the program's group too, in `destroy_process_group`.
      std::ignore = std::make_unique<decltype(group_)>(group_).release();
    }
  }

 private:
  /// A call that is not asynchronous runs on the current stream, as FSDP2's do.
  template <typename Options>
  [[nodiscard]] Options options() const {
    Options options;
    options.asyncOp = type_ == c10::kCPU;
    return options;
  }

  Unfinished follow(const c10::intrusive_ptr<c10d::Work>& work) {
    if (!work) {
      return {};
    }
    if (type_ != c10::kCPU || !communicator_.has_peers()) {
      work->wait();  // without a timeout, it is the stream that waits
      return {};
    }
    // The backend's own timeout runs from here.
    return {.finish = [&monitor = communicator_.monitor(), work,
                       due = Clock::now() + communicator_.timeout()](Clock::time_point deadline) {
      if (!completes(work, monitor, deadline)) {
        throw Unreachable(Unreachable::kUnknown, Clock::now() + kPollInterval >= due
                                                     ? Unreachable::Reason::kLate
                                                     : Unreachable::Reason::kDisconnected);
      }
    }};
  }

  /// Gloo's collectives cannot be aborted, and the wait of its reduce-scatter ignores a timeout. So
  /// another thread waits, which is left behind if the group is lost.
  static bool completes(const c10::intrusive_ptr<c10d::Work>& work, const Monitor& monitor,
                        Clock::time_point deadline) {
    std::packaged_task<bool()> wait([work] {
      try {
        return work->wait();
      } catch (const std::exception&) {
        return false;
      }
    });
    std::future<bool> result = wait.get_future();
    work->isCompleted() ? wait() : std::thread(std::move(wait)).detach();
    while (result.wait_for(kPollInterval) != std::future_status::ready) {
      if (monitor.is_lost() || Clock::now() >= deadline) {
        return false;
      }
    }
    return result.get();
  }

  Communicator& communicator_;
  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  c10::DeviceType type_;
  bool is_ours_;
  std::atomic<bool> is_aborted_ = false;
  std::shared_ptr<void> abort_on_loss_;
};

}  // namespace

std::unique_ptr<Backend> backend_on(Communicator& communicator,
                                    c10::intrusive_ptr<c10d::ProcessGroup> group,
                                    c10::DeviceType type) {
  return std::make_unique<ProcessGroupBackend>(communicator, std::move(group), type,
                                               /*is_ours=*/false);
}

std::unique_ptr<Backend> backend_on(Communicator& communicator,
                                    const c10::intrusive_ptr<c10d::Backend>& made,
                                    c10::DeviceType type) {
  return std::make_unique<ProcessGroupBackend>(communicator, process_group_around(made, type), type,
                                               /*is_ours=*/true);
}

std::unique_ptr<Transport> transport_on(Communicator& communicator,
                                        const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                                        const std::vector<int>& ranks) {
  // Far above the program's tags, and a multiple of any number of interfaces up to 10. Groups that
  // share a process group differ in size, as a mesh and one of its rows do.
  const int first_tag = 5040 * (200'000 + (communicator.size() % 200'000));
  const auto start_with = [&](auto operation) {
    return [=](const Message& message, int tag) {
      std::vector<at::Tensor> tensors{message.bytes};
      const auto member = std::ranges::lower_bound(ranks, message.peer) - ranks.begin();
      return ((*group).*operation)(tensors, static_cast<int>(member), first_tag + tag);
    };
  };
  return std::make_unique<GlooTransport>(
      GlooMessages{.send = start_with(&c10d::ProcessGroup::send),
                   .receive = start_with(&c10d::ProcessGroup::recv),
                   .interfaces = gloo_interfaces_of(*group->getBackend(c10::kCPU))},
      communicator.shared_monitor());
}

}  // namespace shardine::detail
