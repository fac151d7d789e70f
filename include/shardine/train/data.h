#pragma once

#include <shardine/group.h>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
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

template <typename Dataset>
using BatchOf = decltype(collated(std::declval<Dataset&>().get_batch(std::vector<size_t>())));

}  // namespace detail

/// A dataset, and how to split it into batches. The dataset is a `torch::data` one, `Tokens`, or
/// any type with `size()` and `get_batch(indices)`. Examples are stacked into a `Batch`, and any
/// other type of batch is passed on as it is. Batches are made in the training thread.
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

  int64_t size;
  LoaderOptions options;
  std::function<BatchType(const std::vector<size_t>&)> get_batch;
};

template <typename Dataset>
Loader(Dataset, const LoaderOptions&) -> Loader<detail::BatchOf<Dataset>>;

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
