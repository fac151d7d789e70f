#include "device/checksum.h"

#include "accelerator/accelerator.h"
#include "world.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randint.h>

#include <set>

namespace checksum_test {
namespace {

using shardine::detail::ByteRows;

TEST(Checksum, DependsOnTheBytesAndNotOnTheirLayoutOrOnTheKernel) {
  const auto generator = at::make_generator<at::CPUGeneratorImpl>(0);
  const at::Tensor memory = at::randint(256, {200'000}, generator, at::kByte).to(accelerator());
  std::vector<ByteRows> strided;
  std::vector<ByteRows> dense;
  for (const int64_t run : {1, 6, 16, 1001, 16'384, 40'016}) {
    for (const int64_t offset : {0, 1, 2, 16}) {
      for (const int64_t size : {int64_t{0}, run, (2 * run) + 1, (4 * run) - 1, 4 * run}) {
        const at::Tensor matrix = memory.as_strided({4, run}, {run + offset, 1}, offset);
        strided.push_back({matrix, size});
        dense.push_back(ByteRows::of(matrix.reshape(-1).slice(0, 0, size).clone()));
      }
    }
  }
  const auto checksums_of = [](const std::vector<ByteRows>& all) {
    std::vector<int64_t> values;
    for (const auto& checksum : shardine::detail::start_checksums(all)) {
      values.push_back(checksum.get());
    }
    return values;
  };
  const std::vector<int64_t> by_kernel = checksums_of(strided);
  EXPECT_GT(std::set(by_kernel.begin(), by_kernel.end()).size(), 80);
  EXPECT_EQ(checksums_of(dense), by_kernel);
  simulated_offer_kernels(false);
  EXPECT_EQ(checksums_of(strided), by_kernel);
  simulated_offer_kernels(true);
  EXPECT_STREQ(simulated_take_races(), "");
}

}  // namespace
}  // namespace checksum_test
