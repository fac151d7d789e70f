// NCCL through its own C interface, for C++ programs, which have no process group. torch does not
// ship the header of its NCCL backend in every release, and that class changes between them.

#include "comm/backend.h"
#include "comm/communicator.h"
#include "comm/monitor.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>
#include <nccl.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

namespace shardine::detail {
namespace {

constexpr std::chrono::milliseconds kNcclWatchInterval{200};
constexpr std::chrono::milliseconds kNcclPollInterval{1};
constexpr std::chrono::seconds kNcclFlushTime{10};

std::string nccl_error_text(ncclResult_t status, const char* action, const char* remedy = "") {
  if (status == ncclInProgress) {
    return error_text("nccl", "could not ", action, " before the deadline. Another rank has ended ",
                      "or is stuck; see its output, and restart the job.");
  }
  return error_text("nccl", "could not ", action, ": ", ncclGetErrorString(status), ". ",
                    ncclGetLastError(nullptr), " Set NCCL_DEBUG=WARN to see more.", remedy);
}

void check_nccl(ncclResult_t status, const char* action) {
  if (status != ncclSuccess) {
    throw Error(nccl_error_text(status, action));
  }
}

ncclDataType_t nccl_type_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kDouble:
      return ncclFloat64;
    case at::kFloat:
      return ncclFloat32;
    case at::kHalf:
      return ncclFloat16;
    default:
      TORCH_INTERNAL_ASSERT(tensor.scalar_type() == at::kBFloat16);
      return ncclBfloat16;
  }
}

/// A kernel that waits for a dead rank never ends, and nor does a host that waits for it. So a
/// thread aborts the communicator when the group is lost, or a collective misses its deadline.
///
/// NCCL also waits for other ranks on the host: to start, and in the first transfer to each peer.
/// No other thread may abort such a call, so the communicator is non-blocking, and the caller
/// polls.
class NcclBackend final : public Backend {
 public:
  NcclBackend(Communicator& communicator, const Rendezvous& at)
      : communicator_(communicator), device_(at.device), size_(at.size) {
    ncclUniqueId id{};
    if (at.index == 0) {
      check_nccl(ncclGetUniqueId(&id), "start NCCL");
      at.store->set("id", std::string(id.internal, sizeof(id.internal)));
    }
    at.store->get_to_str("id").copy(id.internal, sizeof(id.internal));
    const c10::DeviceGuard guard(device_);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    finish(ncclCommInitRankConfig(&nccl_, at.size, id, at.index, &config), "connect the GPUs",
           " Each rank needs a GPU of its own, such as that of its local_rank(). Ranks that must "
           "share one need SHARDINE_THROUGH_HOST=1.");
    watcher_ = std::thread([this] { watch(); });
  }

  ~NcclBackend() override {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    stop_requested_.notify_one();
    watcher_.join();
    // The host runs ahead of the GPU, and an abort would cut off what other ranks still await.
    while (!is_aborted_ && !has_failed() && !pending_.empty()) {
      std::this_thread::sleep_for(kNcclPollInterval);
    }
    if (!pending_.empty() || communicator_.monitor().is_lost()) {
      end();
    } else if (!is_aborted_) {
      destroy();
    }
  }

  [[nodiscard]] std::string name() const override { return "NCCL"; }

  Unfinished all_gather(const at::Tensor& rows, const at::Tensor& own) override {
    return queue([&](cudaStream_t stream) {
      return ncclAllGather(own.const_data_ptr(), rows.mutable_data_ptr(), own.nbytes(), ncclUint8,
                           nccl_, stream);
    });
  }

  Unfinished all_to_all(const at::Tensor& received_rows, const at::Tensor& sent_rows) override {
    const size_t each = sent_rows.nbytes() / size_;
    const auto* sent = static_cast<const char*>(sent_rows.const_data_ptr());
    auto* received = static_cast<char*>(received_rows.mutable_data_ptr());
    return queue([&](cudaStream_t stream) {
      ncclResult_t status = ncclGroupStart();
      const auto note = [&](ncclResult_t result) {
        status = status == ncclSuccess || status == ncclInProgress ? result : status;
      };
      for (int member = 0; member < size_; ++member) {
        note(ncclSend(sent + (member * each), each, ncclUint8, member, nccl_, stream));
        note(ncclRecv(received + (member * each), each, ncclUint8, member, nccl_, stream));
      }
      note(ncclGroupEnd());
      return status;
    });
  }

  Unfinished broadcast(const at::Tensor& tensor, int from) override {
    return queue([&](cudaStream_t stream) {
      return ncclBroadcast(tensor.const_data_ptr(), tensor.mutable_data_ptr(), tensor.nbytes(),
                           ncclUint8, from, nccl_, stream);
    });
  }

  Unfinished reduce_scatter(const at::Tensor& own, const at::Tensor& rows) override {
    return queue([&](cudaStream_t stream) {
      return ncclReduceScatter(rows.const_data_ptr(), own.mutable_data_ptr(), own.numel(),
                               nccl_type_of(own), ncclSum, nccl_, stream);
    });
  }

  Unfinished all_reduce(const at::Tensor& tensor) override {
    return queue([&](cudaStream_t stream) {
      return ncclAllReduce(tensor.const_data_ptr(), tensor.mutable_data_ptr(), tensor.numel(),
                           nccl_type_of(tensor), ncclSum, nccl_, stream);
    });
  }

  void check() const override {
    if (is_aborted_) {
      throw Error(error_text("nccl", "a transfer between GPUs failed or missed the deadline, so ",
                             "what the GPU has computed since is void. Restart the job."));
    }
  }

  void abort() override {
    const std::scoped_lock lock(mutex_);
    end();
  }

 private:
  Unfinished queue(c10::function_ref<ncclResult_t(cudaStream_t)> call) {
    const c10::DeviceGuard guard(device_);
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device_.index());
    const std::scoped_lock lock(mutex_);
    check();
    finish(call(stream), "queue a collective");  // only then is the kernel on the stream
    pending_.emplace_back(c10::Event(c10::kCUDA), Clock::now() + communicator_.timeout())
        .first.record(stream);
    return {};
  }

  /// After this rank's kernels have ended, NCCL's proxy thread may still be sending their bytes.
  /// Only ncclCommDestroy lets it finish. That also waits for the other ranks of this host, with no
  /// deadline, so it runs on a thread that can be left behind.
  void destroy() {
    std::packaged_task<void()> task([nccl = nccl_] { ncclCommDestroy(nccl); });
    const std::future<void> done = task.get_future();
    std::thread(std::move(task)).detach();
    done.wait_for(kNcclFlushTime);
  }

  void end() {
    if (!is_aborted_.exchange(true)) {
      ncclCommAbort(nccl_);
    }
  }

  [[nodiscard]] ncclResult_t state() const {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t asked = ncclCommGetAsyncError(nccl_, &state);
    return asked == ncclSuccess ? state : asked;
  }

  /// Waits for the call that returned `status`. If it fails, it aborts and throws.
  void finish(ncclResult_t status, const char* action, const char* remedy = "") {
    const Clock::time_point deadline = Clock::now() + communicator_.timeout();
    // Queueing takes far less than a sleep; connecting takes seconds.
    const Clock::time_point spin_until = Clock::now() + kNcclPollInterval;
    while (status == ncclInProgress && Clock::now() < deadline &&
           !communicator_.monitor().is_lost()) {
      if (Clock::now() < spin_until) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(kNcclPollInterval);
      }
      status = state();
    }
    if (status != ncclSuccess) {
      const std::string text = nccl_error_text(status, action, remedy);
      end();
      throw Error(text);
    }
  }

  [[nodiscard]] bool has_failed() {
    try {
      const c10::DeviceGuard guard(device_);
      // Or the query would spoil a CUDA graph that another thread is capturing.
      const c10::cuda::CUDAStreamCaptureModeGuard own_thread(cudaStreamCaptureModeThreadLocal);
      while (!pending_.empty() && pending_.front().first.query()) {
        pending_.pop_front();
      }
    } catch (const std::exception&) {
      return true;
    }
    return !pending_.empty() && (Clock::now() >= pending_.front().second ||
                                 state() != ncclSuccess || communicator_.monitor().is_lost());
  }

  void watch() {
    std::unique_lock lock(mutex_);
    while (!stop_requested_.wait_for(lock, kNcclWatchInterval, [&] { return stopping_; })) {
      if (!is_aborted_ && !pending_.empty() && has_failed()) {
        end();
      }
    }
  }

  Communicator& communicator_;
  at::Device device_;
  int size_;
  ncclComm_t nccl_ = nullptr;
  std::atomic<bool> is_aborted_ = false;
  std::mutex mutex_;
  std::condition_variable stop_requested_;
  bool stopping_ = false;
  std::deque<std::pair<c10::Event, Clock::time_point>> pending_;
  std::thread watcher_;
};

[[gnu::constructor]] void register_nccl() {
  register_backend(c10::kCUDA, [](Communicator& communicator, const Rendezvous& at) {
    return std::make_unique<NcclBackend>(communicator, at);
  });
}

}  // namespace
}  // namespace shardine::detail
