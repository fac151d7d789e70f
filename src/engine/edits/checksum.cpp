#include "engine/edits/checksum.h"

#include "base/text.h"
#include "device/memory.h"

#include <ATen/ops/scalar_tensor.h>

#include <array>
#include <cstring>

namespace shardine::detail {
namespace {

// Fletcher's two running sums, the second of which sees values move, in lanes that vectorize. The
// words are mixed first, so that changes to sign bits alone cannot cancel.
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

}  // namespace

at::Tensor checksum_of(const at::Tensor& bytes) {
  const PlainTensorScope plain;
  if (bytes.is_cpu()) {
    return at::scalar_tensor(static_cast<int64_t>(digest_of(bytes)), at::kLong);
  }
  // The sum of its words, and of the bytes that are left over.
  const int64_t in_words = bytes.storage_offset() % 8 == 0 ? bytes.numel() / 8 * 8 : 0;
  const at::Tensor sum = elements_of(bytes.narrow(0, 0, in_words), at::kLong).sum();
  return in_words == bytes.numel() ? sum : sum.add(bytes.slice(0, in_words).sum());
}

}  // namespace shardine::detail
