#include "train/fingerprint.h"

#include "device/random_state.h"
#include "device/streams.h"

#include <bit>
#include <cmath>
#include <random>
#include <set>
#include <span>

namespace shardine::detail {
namespace {

/// A sum of a tensor's elements with random weights. Unlike a hash, it lets floats differ in their
/// last bits, as they do when another CPU prepares them.
struct Digest {
  double sum = 0;
  double tolerance = 0;

  [[nodiscard]] bool is_near(double other) const { return std::abs(sum - other) <= tolerance; }
};

Digest digest_of(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested() ||
      tensor.is_quantized() || tensor.is_complex() || tensor.is_meta()) {
    return {};
  }
  const at::Tensor values = tensor.detach().cpu().to(at::kDouble).contiguous();
  std::mt19937 weights;  // NOLINT(*-msc32-c,*-msc51-cpp,*-random-generator-seed): always the same
  double sum = 0;
  double squares = 0;
  for (const double value : std::span(values.const_data_ptr<double>(), values.numel())) {
    const double bounded = std::abs(value) < 1e30 ? value : 1;  // NaN, and what stands for a mask
    sum += bounded * ((static_cast<double>(weights()) * 0x1p-31) - 1);
    squares += bounded * bounded;
  }
  const double precision = tensor.element_size() < 4 ? 1e-2 : 1e-6;
  return {sum, tensor.is_floating_point() ? precision * std::sqrt(squares) : 0};
}

struct NotedBatch {
  std::vector<size_t> indices;
  std::vector<double> sums;
};

std::vector<NotedBatch> noted_batches(std::span<const double> numbers, const Task& task) {
  std::vector<NotedBatch> batches;
  while (numbers.size() >= 4 && numbers[3] <= static_cast<double>(numbers.size() - 4)) {
    const auto count = [&](size_t index) { return static_cast<int64_t>(numbers[index]); };
    const Split split(
        task.size, 1,
        {.batch_size = count(2), .shuffle = task.options.shuffle, .seed = task.options.seed});
    const std::span<const double> sums = numbers.subspan(4, count(3));
    batches.push_back({split.indices(count(0), count(1), 0), {sums.begin(), sums.end()}});
    numbers = numbers.subspan(4 + sums.size());
  }
  return batches;
}

/// Reads the batch again, and returns the positions of the tensors that differ from its sums. Those
/// become the new ones.
std::set<size_t> changes_in(NotedBatch& batch, const Task& task) {
  std::set<size_t> changed;
  const AnyBatch loaded = task.load(batch.indices);
  const std::vector<at::Tensor*>& tensors = loaded.tensors;
  batch.sums.resize(std::max(batch.sums.size(), tensors.size()));
  for (size_t i = 0; i < batch.sums.size(); ++i) {
    const Digest digest = i < tensors.size() ? digest_of(*tensors[i]) : Digest();
    if (!digest.is_near(std::exchange(batch.sums[i], digest.sum))) {
      changed.insert(i);
    }
  }
  return changed;
}

}  // namespace

OnBatch Fingerprint::noter(const Split& split, int64_t epoch, int64_t taken) {
  const uint64_t number = (taken / split.stride()) + 1;
  // A checkpoint may come without any.
  if (!numbers_.empty() && (epoch > 0 || (number > 16 && !std::has_single_bit(number)))) {
    return {};
  }
  return [=, this, size = std::ssize(split.indices(epoch, taken, 0))](
             const std::vector<at::Tensor*>& tensors) {
    for (const int64_t count : {epoch, taken, size, std::ssize(tensors)}) {
      numbers_.push_back(static_cast<double>(count));
    }
    for (const at::Tensor* tensor : tensors) {
      numbers_.push_back(digest_of(*tensor).sum);
    }
  };
}

bool Fingerprint::matches() const {
  const RandomStateGuard keep_random(accelerator_in_use());
  std::vector<NotedBatch> batches = noted_batches(numbers_, task_);
  std::set<size_t> suspects;
  for (NotedBatch& batch : batches) {
    suspects.merge(changes_in(batch, task_));
  }
  // Enough to see an augmentation of one sample in a hundred, or of one batch in ten.
  constexpr size_t kLeastSamples = 1024;
  constexpr size_t kLeastBatches = 64;
  for (size_t read = 0, samples = 0;
       !suspects.empty() && (read < kLeastBatches || samples < kLeastSamples); ++read) {
    NotedBatch& batch = batches[read % batches.size()];
    for (const size_t random : changes_in(batch, task_)) {
      suspects.erase(random);
    }
    samples += std::max<size_t>(batch.indices.size(), 1);
  }
  return suspects.empty();
}

}  // namespace shardine::detail
