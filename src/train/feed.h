#pragma once

#include <shardine/detail/task.h>

namespace shardine::detail {

/// One rank's batch, on its device.
struct Share {
  BoundStep run;
  int64_t samples;      ///< 0 if it only keeps the rank in step
  int64_t all_samples;  ///< of all ranks
};

/// Is shown the tensors of a batch, before they are moved to the device.
using OnBatch = std::function<void(const std::vector<at::Tensor*>&)>;

/// Where a feed stands between two batches. A checkpoint keeps it.
struct FeedPosition {
  int64_t epoch = 0;
  int64_t taken = 0;  ///< samples of this epoch, by all ranks; 0 again once it has ended
  std::vector<int64_t> stream = {};  ///< the bytes of this rank's stream's state
};

/// A loader's batches, in order. Every method that is not const is collective.
class Feed {
 public:
  /// Throws unless all ranks have the same loader. For evaluation, it has each sample once.
  static std::unique_ptr<Feed> of(const Setting& setting, const Task& task, bool is_training);
  Feed() = default;
  Feed(const Feed&) = delete;
  Feed& operator=(const Feed&) = delete;
  virtual ~Feed() = default;

  [[nodiscard]] const FeedPosition& position() const { return position_; }
  /// Before the first batch, and to go anywhere else.
  virtual void seek(const FeedPosition& position) = 0;
  virtual Share next(const OnBatch& on_batch) = 0;

  /// Null for a stream, whose length is not known.
  [[nodiscard]] virtual const Split* split() const = 0;
  /// What a resume must find the same.
  [[nodiscard]] virtual std::string description() const = 0;

 protected:
  FeedPosition position_;  // NOLINT(*-non-private-member-variables-in-classes)
};

}  // namespace shardine::detail
