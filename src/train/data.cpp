#include <shardine/train/data.h>

#include "checkpoint/store/files.h"
#include "device/memory.h"
#include "train/raw_bytes.h"

#include <ATen/ops/stack.h>

#include <bit>
#include <regex>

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

/// The length of the header, if it is a `.npy` file. Throws unless it holds `dtype`, row by row.
std::optional<int64_t> checked_numpy_header(const File& file, const Path& path,
                                            c10::ScalarType dtype) {
  // The magic string, a version of two bytes, and the length of a Python dict that follows.
  if (file.size() < 12 || file.read(0, 6) != "\x93NUMPY") {
    return std::nullopt;
  }
  const int64_t start = file.read(6, 1) == "\x01" ? 10 : 12;
  const int64_t length = from_raw_bytes<uint32_t>(file.read(8, start - 8));
  constexpr int64_t kLongest = 4096;  // a header of plain integers has about 120 bytes
  const std::string dict = file.read(start, std::min({length, kLongest, file.size() - start}));
  const size_t width = c10::elementSize(dtype);
  const std::string expected =
      c10::str(width == 1 ? "|" : "<", c10::isSignedType(dtype) ? "i" : "u", width);
  std::smatch found;
  std::regex_search(dict, found, std::regex(R"('descr': *'([<>|=]\w+)')"));
  if (found.str(1) != expected) {
    throw Fault(path.string(), " is a NumPy file of dtype '", found.str(1), "', and ", dtype,
                " is '", expected, "'. Pass the file's dtype");
  }
  if (std::regex_search(dict, std::regex("'fortran_order': *True"))) {
    throw Fault(path.string(), " is a NumPy file in Fortran order. Save it in C order");
  }
  return start + length;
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
    detail::refuse_data("rank ", rank, " of ", ranks_, " has no batch after ", taken,
                        " samples. Pass a rank of the split, and a count that is not negative.");
  }
  const uint64_t key = detail::scrambled(detail::scrambled(options_.seed + 1) + epoch);
  const int64_t first = std::min(taken, epoch_size_) + (rank * options_.batch_size);
  std::vector<size_t> indices;
  for (int64_t position = first; position < std::min(first + options_.batch_size, epoch_size_);
       ++position) {
    indices.push_back(options_.shuffle ? detail::permuted(position, samples_, key) : position);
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
    if (const std::optional<int64_t> length = checked_numpy_header(file, path, dtype)) {
      if (header_bytes != 0 && header_bytes != *length) {
        throw Fault(path.string(), " is a NumPy file with a header of ", *length, " bytes, not ",
                    header_bytes, ". Leave header_bytes out");
      }
      header_bytes = *length;
    }
    if (size <= header_bytes || size % width != 0) {
      throw Fault(path.string(), " has ", size, " bytes, which are not a header of ", header_bytes,
                  " and then tokens of ", width, " each");
    }
    return tensor_on(file.map(), {(size - header_bytes) / width}, {1}, dtype, header_bytes / width);
  });
}

}  // namespace shardine
