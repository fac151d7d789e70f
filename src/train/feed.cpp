#include "train/feed.h"

#include "comm/communicator.h"
#include "compat/dispatch.h"
#include "device/streams.h"
#include "train/means.h"
#include "train/session.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <c10/core/thread_pool.h>

#include <deque>
#include <future>

namespace shardine::detail {
namespace {

constexpr int64_t kMostWorkers = 1024;
constexpr size_t kBatchesPerWorker = 2;

/// Makes things ahead of their use, and hands them out in order. Without workers it makes each when
/// it is taken.
template <typename T>
class Ahead {
 public:
  Ahead(int64_t workers, size_t depth) : depth_(workers > 0 ? depth : 1) {
    ThreadGenerator::prepare();
    if (workers > 0) {
      pool_.emplace(static_cast<int>(workers), -1, at::init_num_threads);
    }
  }

  [[nodiscard]] bool is_full() const { return made_.size() >= depth_; }
  void add(std::function<T()> make) {
    if (!pool_) {
      made_.push_back(std::async(std::launch::deferred, std::move(make)));
      return;
    }
    const auto task = std::make_shared<std::packaged_task<T()>>(std::move(make));
    made_.push_back(task->get_future());
    pool_->run([task] { (*task)(); });
  }
  T take() {
    std::future<T> first = std::move(made_.front());
    made_.pop_front();
    return first.get();
  }
  /// Afterwards no worker is busy.
  void clear() {
    if (pool_) {
      pool_->waitWorkComplete();
    }
    made_.clear();
  }

 private:
  size_t depth_;
  std::deque<std::future<T>> made_;
  std::optional<c10::ThreadPool> pool_;
};

/// The generator of a batch, which is the same whenever and wherever that is made.
at::Generator generator_of(uint64_t seed, int64_t epoch, int64_t place, int rank) {
  return at::make_generator<at::CPUGeneratorImpl>(
      hash_of(c10::str(seed, " ", epoch, " ", place, " ", rank)));
}

BoundStep moved_to_device(const AnyBatch& batch, const Setting& setting) {
  const at::Device device = resolve_device(setting.options.shard.device);
  for (at::Tensor* tensor : batch.tensors) {
    *tensor = tensor->to(device, tensor->scalar_type());
  }
  return batch.run;
}

class DatasetFeed final : public Feed {
 public:
  DatasetFeed(const Setting& setting, const Task& task, const LoaderOptions& options, bool repeats)
      : setting_(setting),
        task_(task),
        options_(options),
        split_(task.size, setting.model.group().size(), options),
        repeats_(repeats),
        ahead_(options.workers, kBatchesPerWorker * options.workers) {}

  void seek(const FeedPosition& position) override {
    ahead_.clear();
    position_ = position;
    advance(position_, 0);  // drop_last on other ranks may have ended the epoch
    next_to_make_ = position_;
  }

  Share next(const OnBatch& on_batch) override {
    for (; !ahead_.is_full() && (repeats_ || next_to_make_.epoch == position_.epoch);
         advance(next_to_make_, split_.stride())) {
      ahead_.add([this, place = next_to_make_] { return make(place); });
    }
    const AnyBatch batch = ahead_.take();
    if (on_batch) {
      on_batch(batch.tensors);
    }
    Share share{.run = moved_to_device(batch, setting_),
                .samples = std::ssize(split_.indices(position_.epoch, position_.taken, rank_)),
                .all_samples = std::min(split_.stride(), split_.epoch_size() - position_.taken)};
    advance(position_, split_.stride());
    return share;
  }

  [[nodiscard]] const Split* split() const override { return &split_; }
  [[nodiscard]] std::string description() const override {
    return c10::str(task_.size, " samples ",
                    options_.shuffle ? c10::str("shuffled by seed ", options_.seed) : "in order");
  }

 private:
  void advance(FeedPosition& position, int64_t samples) const {
    position.taken += samples;
    if (position.taken >= split_.epoch_size()) {
      position = {.epoch = position.epoch + 1};
    }
  }

  [[nodiscard]] AnyBatch make(const FeedPosition& place) const {
    std::optional<ThreadGenerator> random;
    if (options_.workers > 0) {
      random.emplace(generator_of(options_.seed, place.epoch, place.taken, rank_));
    }
    const std::vector<size_t> indices = split_.indices(place.epoch, place.taken, rank_);
    return task_.load(indices.empty() ? split_.indices(place.epoch, 0, 0) : indices);
  }

  const Setting& setting_;
  const Task& task_;
  LoaderOptions options_;
  Split split_;
  bool repeats_;
  int rank_ = setting_.model.group().rank();
  FeedPosition next_to_make_;
  Ahead<AnyBatch> ahead_;  ///< last, so that its workers end first
};

/// It reads one batch ahead, since an epoch ends when no rank has another. So the stream never
/// draws from torch's default generator, whose saved state would be one batch too far.
class StreamFeed final : public Feed {
 public:
  StreamFeed(const Setting& setting, const Stream<AnyBatch>& stream, const LoaderOptions& options)
      : setting_(setting),
        stream_(stream),
        seed_(options.seed),
        ahead_(std::min<int64_t>(options.workers, 1), kBatchesPerWorker * options.workers) {}

  void seek(const FeedPosition& position) override {
    position_ = position;
    is_started_ = false;
    if (position.epoch > 0 || position.taken > 0) {
      const std::string bytes(position.stream.begin(), position.stream.end());
      reads_ = std::stoll(bytes);
      start(position.epoch - (position.taken == 0 ? 1 : 0));
      stream_.restore(state_ = bytes.substr(bytes.find(' ') + 1));
    }
  }

  Share next(const OnBatch& /*on_batch*/) override {
    if (!std::exchange(is_started_, true)) {
      if (position_.taken == 0) {
        reads_ = 0;
        start(position_.epoch);
      }
      read();
    }
    if (all_samples_ == 0) {
      group_.communicator().refuse(error_text("data", "the stream has no batch in epoch ",
                                              position_.epoch,
                                              ". Its start() must begin each epoch anew."));
    }
    const Share share{.run = moved_to_device(coming_.batch ? *coming_.batch : stand_in(), setting_),
                      .samples = samples_in(coming_),
                      .all_samples = all_samples_};
    position_.taken += all_samples_;
    if (coming_.batch) {
      ++reads_;
      state_ = std::move(coming_.state);
    }
    read();
    if (all_samples_ == 0) {
      state_ = coming_.state;
      position_ = {.epoch = position_.epoch + 1};
      is_started_ = false;
    }
    const std::string bytes = c10::str(reads_, " ", state_);
    position_.stream.assign(bytes.begin(), bytes.end());
    return share;
  }

  [[nodiscard]] const Split* split() const override { return nullptr; }
  [[nodiscard]] std::string description() const override {
    return c10::str("a stream at world size ", group_.size(), " with seed ", seed_);
  }

 private:
  struct Read {
    std::optional<AnyBatch> batch;
    std::string state;  ///< after it
  };

  static int64_t samples_in(const Read& read) {
    if (!read.batch) {
      return 0;
    }
    const std::vector<at::Tensor*>& tensors = read.batch->tensors;
    return tensors.empty() || tensors[0]->dim() == 0 ? 1
                                                     : std::max<int64_t>(tensors[0]->size(0), 1);
  }

  void start(int64_t epoch) {
    ahead_.clear();
    const ThreadGenerator random(generator_of(seed_, epoch, -1, group_.rank()));
    stream_.start(epoch);
    state_ = stream_.state();
    requested_ = reads_;
    has_ended_ = is_exhausted_ = false;
    stand_in_.reset();
  }

  /// Finds the coming batch, and how many samples the ranks have in theirs.
  void read() {
    while (!is_exhausted_ && !ahead_.is_full()) {
      ahead_.add(
          [this, random = generator_of(seed_, position_.epoch, requested_++, group_.rank())] {
            const ThreadGenerator scope(random);
            std::optional<AnyBatch> batch =
                std::exchange(has_ended_, true) ? std::nullopt : stream_.next();
            has_ended_ = !batch;
            return Read{std::move(batch), stream_.state()};
          });
    }
    if (!is_exhausted_) {
      coming_ = ahead_.take();
      is_exhausted_ = !coming_.batch;
    }
    all_samples_ = static_cast<int64_t>(summed(group_, "the size of a stream's batch",
                                               {static_cast<double>(samples_in(coming_))})[0]);
  }

  /// For a rank whose epoch has ended before another's: its first batch again.
  const AnyBatch& stand_in() {
    if (!stand_in_) {
      ahead_.clear();
      const ThreadGenerator random(generator_of(seed_, position_.epoch, -2, group_.rank()));
      stream_.start(position_.epoch);
      stand_in_ = stream_.next();
      stream_.restore(coming_.state);
    }
    if (!stand_in_) {
      throw Error(error_text("data", "the stream has no batch in epoch ", position_.epoch,
                             " on rank ", group_.rank(), ". Give every rank at least one."));
    }
    return *stand_in_;
  }

  const Setting& setting_;
  const Group& group_ = setting_.model.group();
  const Stream<AnyBatch>& stream_;
  uint64_t seed_;
  bool is_started_ = false;
  int64_t reads_ = 0;  ///< this rank's batches of the epoch that were handed out
  std::string state_;  ///< after those
  int64_t requested_ = 0;
  Read coming_;
  int64_t all_samples_ = 0;
  bool is_exhausted_ = false;
  bool has_ended_ = false;  ///< the same, for the worker, which is further
  std::optional<AnyBatch> stand_in_;
  Ahead<Read> ahead_;  ///< last, so that its worker ends first
};

}  // namespace

std::unique_ptr<Feed> Feed::of(const Setting& setting, const Task& task, bool is_training) {
  LoaderOptions options = task.options;
  options.shuffle = options.shuffle && is_training;
  options.drop_last = options.drop_last && is_training;
  require("data", options.workers >= 0 && options.workers <= kMostWorkers,
          "workers must be from 0 to 1024", static_cast<double>(options.workers));
  std::unique_ptr<Feed> feed;
  if (task.stream) {
    feed = std::make_unique<StreamFeed>(setting, *task.stream, options);
  } else {
    feed = std::make_unique<DatasetFeed>(setting, task, options, /*repeats=*/is_training);
  }
  require_alike(setting.model.group().communicator(), "the loaders",
                task.stream ? feed->description()
                            : c10::str(task.size, " samples\nbatch_size=", options.batch_size,
                                       "\nshuffle=", options.shuffle,
                                       "\nseed=", is_training ? options.seed : 0,
                                       "\ndrop_last=", options.drop_last));
  return feed;
}

}  // namespace shardine::detail
