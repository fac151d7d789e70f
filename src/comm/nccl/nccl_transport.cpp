// NCCL through its own C interface. torch does not ship the header of its NCCL process group in
// every release, and that class changes between them; send and receive do not.

#include "comm/communicator.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAStream.h>
#include <nccl.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

namespace shardine::detail {
namespace {

constexpr std::chrono::milliseconds kNcclWatchInterval{200};
constexpr std::chrono::milliseconds kNcclPollInterval{1};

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

/// A kernel that waits for a dead rank never ends, and nor does a host that waits for it. So a
/// thread watches each transfer's deadline, and aborts the communicator when one is missed.
///
/// NCCL also waits for other ranks on the host: to start, and in the first transfer to each peer.
/// No other thread may abort such a call, so the communicator is non-blocking, and the caller
/// polls.
class NcclTransport final : public DeviceTransport {
 public:
  NcclTransport(Communicator& communicator, const Site& site, at::Device device) : device_(device) {
    ncclUniqueId id{};
    communicator.prepare(site, [&] {
      if (communicator.rank() == 0) {
        check_nccl(ncclGetUniqueId(&id), "start NCCL");
      }
    });
    const std::vector<char> own(std::begin(id.internal), std::end(id.internal));
    std::ranges::copy(communicator.agree(site, own)[0], std::begin(id.internal));
    communicator.await(site, [&](Clock::time_point deadline) {
      const c10::DeviceGuard guard(device_);
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      finish(ncclCommInitRankConfig(&nccl_, communicator.size(), id, communicator.rank(), &config),
             deadline, "connect the GPUs", " Ranks that share a GPU need SHARDINE_THROUGH_HOST=1.");
    });
    watcher_ = std::thread([this] { watch(); });
  }

  ~NcclTransport() override {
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
    abort();  // ncclCommDestroy would wait for the other ranks of this host, with no deadline
  }

  [[nodiscard]] std::string name() const override { return "NCCL"; }

  void post(const Transfer& transfer, Clock::time_point deadline) override {
    const c10::DeviceGuard guard(device_);
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device_.index());
    const std::scoped_lock lock(mutex_);
    check();
    check_nccl(ncclGroupStart(), "start a transfer");
    ncclResult_t status = ncclSuccess;
    const auto note = [&](ncclResult_t result) {
      status = status == ncclSuccess || status == ncclInProgress ? result : status;
    };
    for (const auto& [peer, bytes] : transfer.sends) {
      note(ncclSend(bytes.const_data_ptr(), bytes.nbytes(), ncclUint8, peer, nccl_, stream));
    }
    for (const auto& [peer, bytes] : transfer.receives) {
      note(ncclRecv(bytes.mutable_data_ptr(), bytes.nbytes(), ncclUint8, peer, nccl_, stream));
    }
    note(ncclGroupEnd());
    finish(status, deadline, "queue a transfer");  // only then is the kernel on the stream
    pending_.emplace_back(c10::Event(c10::kCUDA), deadline).first.record(stream);
  }

  void check() const override {
    if (is_aborted_) {
      throw Error(error_text("nccl", "a transfer between GPUs failed or missed the deadline, so ",
                             "what the GPU has computed since is void. Restart the job."));
    }
  }

  void close() override {
    const std::scoped_lock lock(mutex_);
    abort();
  }

 private:
  void abort() {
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
  void finish(ncclResult_t status, Clock::time_point deadline, const char* action,
              const char* remedy = "") {
    // Queueing takes far less than a sleep; connecting takes seconds.
    const Clock::time_point spin_until = Clock::now() + kNcclPollInterval;
    while (status == ncclInProgress && Clock::now() < deadline) {
      if (Clock::now() < spin_until) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(kNcclPollInterval);
      }
      status = state();
    }
    if (status != ncclSuccess) {
      const std::string text = nccl_error_text(status, action, remedy);
      abort();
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
    return !pending_.empty() && (Clock::now() >= pending_.front().second || state() != ncclSuccess);
  }

  void watch() {
    std::unique_lock lock(mutex_);
    while (!stop_requested_.wait_for(lock, kNcclWatchInterval, [&] { return stopping_; })) {
      if (!is_aborted_ && !pending_.empty() && has_failed()) {
        abort();
      }
    }
  }

  at::Device device_;
  ncclComm_t nccl_ = nullptr;
  std::atomic<bool> is_aborted_ = false;
  std::mutex mutex_;
  std::condition_variable stop_requested_;
  bool stopping_ = false;
  std::deque<std::pair<c10::Event, Clock::time_point>> pending_;
  std::thread watcher_;
};

[[gnu::constructor]] void register_nccl() {
  register_device_transport(c10::kCUDA,
                            [](Communicator& communicator, const Site& site, at::Device device) {
                              return std::make_unique<NcclTransport>(communicator, site, device);
                            });
}

}  // namespace
}  // namespace shardine::detail
