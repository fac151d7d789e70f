#include "device/checksum.h"

#include "base/text.h"
#include "compat/accelerator.h"
#include "device/memory.h"
#include "device/plugin.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>

#include <array>
#include <cstring>

namespace shardine::detail {
namespace {

// Fletcher's two running sums, the second of which sees values move, in lanes that vectorize. The
// words are mixed first, so that changes to sign bits alone cannot cancel.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)  // which is not yet up when one is chosen
[[gnu::target_clones("default", "avx2", "avx512f")]]
#endif
uint64_t digest_of(const at::Tensor& bytes) {
  constexpr size_t kLanes = 8;
  std::array<uint64_t, kLanes> sums{};
  std::array<uint64_t, kLanes> sums_of_sums{};
  std::string_view rest(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
  for (; rest.size() >= sizeof(sums); rest.remove_prefix(sizeof(sums))) {
    for (size_t lane = 0; lane < kLanes; ++lane) {
      uint64_t word = 0;
      std::memcpy(&word, rest.data() + (lane * sizeof(word)), sizeof(word));
      sums[lane] += word ^ (word >> 47U);
      sums_of_sums[lane] += sums[lane];
    }
  }
  const auto view = [](const auto& words) {
    return std::string_view(reinterpret_cast<const char*>(words.data()), sizeof(words));
  };
  return hash_of(rest, hash_of(view(sums), hash_of(view(sums_of_sums))));
}

checksums::Launcher& checksum_kernel_of(c10::DeviceType type) {
  static std::array<checksums::Launcher, c10::COMPILE_TIME_MAX_DEVICE_TYPES> kernels{};
  return kernels.at(static_cast<size_t>(type));
}

void add_by_kernel(checksums::Launcher launch, std::span<const ByteRows> all, uint64_t* sums) {
  while (!all.empty()) {
    checksums::Regions regions{};
    for (const auto& [matrix, size] : all.first(std::min(all.size(), regions.each.size()))) {
      regions.each.at(regions.count++) = {
          .data = static_cast<const std::byte*>(matrix.const_data_ptr()),
          .size = size,
          .run = matrix.size(1),
          .pitch = matrix.stride(0)};
    }
    launch(regions, sums);
    sums += regions.count;
    all = all.subspan(regions.count);
  }
}

void add_by_aten(const ByteRows& rows, const at::Tensor& sum) {
  constexpr int64_t kPiece = 16 << 20;  // it bounds the temporaries
  constexpr int64_t kWord = 0xffffffff;
  const at::Tensor bytes = rows.matrix.reshape(-1).slice(0, 0, rows.size);
  for (int64_t begin = 0; begin < rows.size; begin += kPiece) {
    const at::Tensor piece = bytes.slice(0, begin, begin + kPiece);
    const at::Tensor words =
        elements_of(at::constant_pad_nd(piece, {0, 4 - (piece.numel() % 4)}), at::kInt)
            .to(at::kLong)
            .bitwise_and_(kWord);
    const at::Tensor weights = at::arange(begin / 4, (begin / 4) + words.numel(), words.options());
    weights.mul_(int64_t{checksums::kFactors[0]}).bitwise_and_(kWord);
    weights.bitwise_xor_(weights.bitwise_right_shift(checksums::kShift));
    weights.mul_(int64_t{checksums::kFactors[1]}).bitwise_and_(kWord).bitwise_or_(1);
    sum.add_(words.mul_(weights).sum());
  }
}

}  // namespace

int64_t checksum_of(const at::Tensor& bytes) {
  if (bytes.is_cpu()) {
    return static_cast<int64_t>(digest_of(bytes));
  }
  return start_checksums(std::array{ByteRows::of(bytes)})[0].get();
}

int64_t Checksum::get() const {
  if (!has_arrived()) {
    Streams::wait_on_host(arrival_);
  }
  return on_host_.defined() ? on_host_.const_data_ptr<int64_t>()[index_] : known_;
}

ByteRows ByteRows::of(const at::Tensor& bytes) {
  const int64_t size = bytes.numel();
  return {tensor_on(bytes.storage(), {1, size}, {size, 1}, at::kByte, bytes.storage_offset()),
          size};
}

std::vector<Checksum> start_checksums(std::span<const ByteRows> all) {
  if (all.empty()) {
    return {};
  }
  const PlainTensorScope plain;
  const at::Device device = all[0].matrix.device();
  const c10::DeviceGuard guard(device);
  const at::Tensor sums = at::zeros({std::ssize(all)}, at::device(device).dtype(at::kLong));
  if (can_run_kernels(device) && checksum_kernel_of(device.type()) != nullptr) {
    add_by_kernel(checksum_kernel_of(device.type()), all,
                  static_cast<uint64_t*>(sums.mutable_data_ptr()));
  } else {
    for (int64_t index = 0; index < std::ssize(all); ++index) {
      add_by_aten(all[index], sums[index]);
    }
  }
  const at::Tensor on_host = sums.to(at::kCPU, /*non_blocking=*/true);
  const auto arrival = std::make_shared<c10::Event>(device.type());
  arrival->record(current_stream(device));
  std::vector<Checksum> checksums;
  checksums.reserve(all.size());
  for (int64_t index = 0; index < std::ssize(all); ++index) {
    checksums.emplace_back(on_host, index, arrival);
  }
  return checksums;
}

void register_checksum_kernel(c10::DeviceType type, checksums::Launcher launcher) {
  checksum_kernel_of(type) = launcher;
}

}  // namespace shardine::detail
