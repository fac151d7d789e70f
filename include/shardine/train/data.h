#pragma once

#include <shardine/group.h>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace shardine {

struct LoaderOptions {
  /// Samples for each rank in one forward.
  int64_t batch_size = 1;
  bool shuffle = true;
  uint64_t seed = 0;
  /// Leaves out the end of an epoch that does not fill every rank's batch.
  bool drop_last = false;
  /// Threads that make batches ahead of the step; with 0, the training thread does. They share the
  /// dataset, so its `get` must be thread-safe. torch's random numbers in them come from `seed` and
  /// the batch's place in the run, so any number of workers gives the same batches.
  int64_t workers = 0;
};

/// Which samples each rank takes. It keeps no state: a position in an epoch is the number of
/// samples that all ranks have taken, so a run can go on from there, on any number of ranks.
class Split {
 public:
  /// Throws `std::invalid_argument` if an epoch would have no batch.
  Split(int64_t samples, int ranks, const LoaderOptions& options);

  /// How many samples an epoch has, and how many all ranks take at once.
  [[nodiscard]] int64_t epoch_size() const { return epoch_size_; }
  [[nodiscard]] int64_t stride() const { return ranks_ * options_.batch_size; }
  /// The batch of `rank` after `taken` samples. At the end of an epoch it may be short, or empty.
  [[nodiscard]] std::vector<size_t> indices(int64_t epoch, int64_t taken, int rank) const;

 private:
  int64_t samples_;
  int ranks_;
  LoaderOptions options_;
  int64_t epoch_size_;
};

/// What a loader makes of `torch::data::Example`s. Without a target, that is undefined.
struct Batch {
  at::Tensor data;
  at::Tensor target = {};

  auto tensors() { return std::tie(data, target); }
};

namespace detail {

at::Tensor stack_samples(const std::vector<at::Tensor>& samples);

template <typename T>
concept IsExample = requires(const T& example) { at::Tensor(example.data); };

Batch batch_of_example(const IsExample auto& example) {
  if constexpr (requires { at::Tensor(example.target); }) {
    return {example.data, example.target};
  } else {
    return {example.data};
  }
}

template <typename T>
auto collated(T&& batch) {
  using Type = std::remove_cvref_t<T>;
  if constexpr (requires { typename Type::TargetType; } && IsExample<Type>) {
    return batch_of_example(batch);
  } else if constexpr (requires { requires IsExample<typename Type::value_type>; }) {
    std::vector<at::Tensor> data;
    std::vector<at::Tensor> targets;
    for (const auto& example : batch) {
      const Batch sample = batch_of_example(example);
      data.push_back(sample.data);
      targets.push_back(sample.target);
    }
    return Batch{stack_samples(data), stack_samples(targets)};
  } else {
    return std::forward<T>(batch);
  }
}

template <typename T>
concept IsStream = requires(T stream, const std::string& state) {
  stream.start(int64_t{0});
  stream.next().value();
  { stream.state() } -> std::convertible_to<std::string>;
  stream.restore(state);
};

template <typename BatchType>
struct Stream {
  std::function<void(int64_t epoch)> start;
  std::function<std::optional<BatchType>()> next;
  std::function<std::string()> state;
  std::function<void(const std::string&)> restore;
};

template <typename Source>
auto batch_from(Source& source) {
  if constexpr (IsStream<Source>) {
    return collated(*source.next());  // NOLINT(*-optional-access): only its type is asked for
  } else {
    return collated(source.get_batch(std::vector<size_t>()));
  }
}

template <typename Source>
using BatchOf = decltype(batch_from(std::declval<Source&>()));

}  // namespace detail

/// A dataset, and how to split it into batches. The dataset is a `torch::data` one, `Tokens`, or
/// any type with `size()` and `get_batch(indices)`. Examples are stacked into a `Batch`, and any
/// other type of batch is passed on as it is.
template <typename BatchType = Batch>
struct Loader {
  template <typename Dataset>
  Loader(Dataset dataset, const LoaderOptions& loader_options)
      : size(static_cast<int64_t>(std::optional<size_t>(dataset.size()).value_or(0))),
        options(loader_options),
        get_batch([own = std::make_shared<Dataset>(std::move(dataset))](
                      const std::vector<size_t>& indices) {
          return detail::collated(own->get_batch(indices));
        }) {}

  /// A stream makes this rank's batches itself, so only `seed` and `workers` apply. It has:
  ///
  ///   void start(int64_t epoch)             goes to the beginning of an epoch
  ///   std::optional<BatchType> next()       gives nothing at its end; ranks may differ in that
  ///   std::string state() const             any bytes that say where it is, for a checkpoint
  ///   void restore(const std::string&)      goes back there
  ///
  /// One thread at a time calls it. A batch has as many samples as its first tensor has rows.
  template <detail::IsStream Stream>
  explicit Loader(Stream source, const LoaderOptions& loader_options = {})
      : size(0), options(loader_options) {
    const auto own = std::make_shared<Stream>(std::move(source));
    stream = {[own](int64_t epoch) { own->start(epoch); },
              [own]() -> std::optional<BatchType> {
                auto batch = own->next();
                return batch ? std::optional(detail::collated(std::move(*batch))) : std::nullopt;
              },
              [own] { return own->state(); },
              [own](const std::string& state) { own->restore(state); }};
  }

  int64_t size;
  LoaderOptions options;
  std::function<BatchType(const std::vector<size_t>&)> get_batch;
  std::optional<detail::Stream<BatchType>> stream;
};

template <typename Dataset>
Loader(Dataset, const LoaderOptions& = {}) -> Loader<detail::BatchOf<Dataset>>;

struct TokenOptions {
  /// Tokens in a sample.
  int64_t context;
  /// From the start of one sample to that of the next. Unset, it is `context`.
  std::optional<int64_t> stride = {};
};

/// A dataset of windows on a run of tokens. A target is the next token; both are int64.
class Tokens {
 public:
  /// `tokens` is a 1-D tensor of integers on the CPU.
  Tokens(const at::Tensor& tokens, const TokenOptions& options);

  [[nodiscard]] size_t size() const;
  [[nodiscard]] Batch get_batch(const std::vector<size_t>& indices) const;

 private:
  at::Tensor windows_;
};

/// A file of little-endian integers, after `header_bytes` of anything else, as a 1-D tensor. It is
/// mapped and not read, so it may be larger than memory. The file must not shrink meanwhile.
/// A `.npy` file needs no `header_bytes`, and is refused unless it holds `dtype`.
[[nodiscard]] at::Tensor map_tokens(const std::filesystem::path& path, c10::ScalarType dtype,
                                    int64_t header_bytes = 0);

}  // namespace shardine
