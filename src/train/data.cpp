#include <shardine/train/data.h>

#include "checkpoint/files.h"
#include "device/memory.h"

#include <ATen/ops/stack.h>
#include <sys/mman.h>

#include <bit>

namespace shardine {
namespace detail {
namespace {

/// The finalizer of SplitMix64.
uint64_t scrambled(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

/// A permutation of [0, size) that needs no memory, however many windows a token file has: a
/// Feistel network on the next power of four, applied until it lands inside. Resumed runs rely on
/// its order.
uint64_t permuted(uint64_t index, uint64_t size, uint64_t key) {
  constexpr uint64_t kRounds = 12;
  const int half = std::max(2, (static_cast<int>(std::bit_width(size - 1)) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    uint64_t left = index >> half;
    uint64_t right = index & mask;
    for (uint64_t round = 1; round <= kRounds; ++round) {
      left = std::exchange(right, left ^ (scrambled(right + scrambled(key + round)) & mask));
    }
    index = (left << half) | right;
  } while (index >= size);
  return index;
}

[[noreturn]] void refuse_data(const auto&... why) {
  throw std::invalid_argument(error_text("data", why...));
}

}  // namespace

at::Tensor stack_samples(const std::vector<at::Tensor>& samples) {
  return samples.empty() || !samples[0].defined() ? at::Tensor() : at::stack(samples);
}

}  // namespace detail

Split::Split(int64_t samples, int ranks, const LoaderOptions& options)
    : samples_(samples), ranks_(ranks), options_(options), epoch_size_(samples) {
  detail::require("data", options.batch_size >= 1 && options.batch_size <= int64_t{1} << 31,
                  "batch_size must be from 1 to 2^31", static_cast<double>(options.batch_size));
  detail::require("data", ranks >= 1, "there must be a rank", ranks);
  if (samples < 1) {
    detail::refuse_data("the dataset is empty, or does not know its size.");
  }
  epoch_size_ -= options.drop_last ? samples % stride() : 0;
  if (epoch_size_ == 0) {
    detail::refuse_data("drop_last leaves nothing of ", samples, " samples, since ", ranks,
                        " ranks take ", stride(), " at once. Turn it off, or lower batch_size.");
  }
}

std::vector<size_t> Split::indices(int64_t epoch, int64_t taken, int rank) const {
  if (taken < 0 || rank < 0 || rank >= ranks_) {
    detail::refuse_data("rank ", rank, " of ", ranks_, " has no batch after ", taken, " samples.");
  }
  const uint64_t key = detail::scrambled(detail::scrambled(options_.seed + 1) + epoch);
  const int64_t first = std::min(taken, epoch_size_) + (rank * options_.batch_size);
  std::vector<size_t> indices;
  for (int64_t place = first; place < std::min(first + options_.batch_size, epoch_size_); ++place) {
    indices.push_back(options_.shuffle ? detail::permuted(place, samples_, key) : place);
  }
  return indices;
}

Tokens::Tokens(const at::Tensor& tokens, const TokenOptions& options) {
  const int64_t stride = options.stride.value_or(options.context);
  if (!tokens.defined() || tokens.dim() != 1 || !tokens.is_cpu() ||
      !c10::isIntegralType(tokens.scalar_type(), /*includeBool=*/false)) {
    detail::refuse_data("tokens must be a 1-D tensor of integers on the CPU.");
  }
  detail::require("data", std::min(options.context, stride) >= 1,
                  "context and stride must be positive",
                  static_cast<double>(std::min(options.context, stride)));
  if (tokens.size(0) <= options.context) {
    detail::refuse_data(tokens.size(0), " tokens are too few for a context of ", options.context,
                        " and its target.");
  }
  windows_ = tokens.unfold(0, options.context + 1, stride);
}

size_t Tokens::size() const { return windows_.size(0); }

Batch Tokens::get_batch(const std::vector<size_t>& indices) const {
  std::vector<at::Tensor> windows;
  windows.reserve(indices.size());
  for (const size_t index : indices) {
    windows.push_back(windows_[static_cast<int64_t>(index)].to(at::kLong));
  }
  const at::Tensor all = at::stack(windows);
  return {all.slice(1, 0, -1).contiguous(), all.slice(1, 1).contiguous()};
}

at::Tensor map_tokens(const std::filesystem::path& path, c10::ScalarType dtype,
                      int64_t header_bytes) {
  using namespace detail;  // NOLINT(*-using-namespace)
  const auto width = static_cast<int64_t>(c10::elementSize(dtype));
  if (!c10::isIntegralType(dtype, /*includeBool=*/false) || header_bytes < 0 ||
      header_bytes % width != 0) {
    refuse_data("a token file holds integers, after a header that is a multiple of their size.");
  }
  return as_error("data", [&] {
    const File file = File::open(path);
    const int64_t size = file.size();
    if (header_bytes == 0 && size >= 6 && file.read(0, 6) == "\x93NUMPY") {
      throw Fault(path.string(),
                  " is a NumPy file. Pass the length of its header, which is usually 128");
    }
    if (size <= header_bytes || size % width != 0) {
      throw Fault(path.string(), " has ", size, " bytes, which are not a header of ", header_bytes,
                  " and then tokens of ", width, " each");
    }
    // Private, so that a write to the tensor neither crashes nor reaches the file.
    void* memory = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                          file.descriptor(), 0);
    if (memory == MAP_FAILED) {
      throw system_fault("map", path);
    }
    const std::shared_ptr<void> owner(memory, [size](void* start) { ::munmap(start, size); });
    return tensor_on(storage_on(borrowed_memory(memory, owner), size),
                     {(size - header_bytes) / width}, {1}, dtype, header_bytes / width);
  });
}

}  // namespace shardine
