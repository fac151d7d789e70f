#include "device/host_pool.h"

#include "reference.h"

#include <cstring>
#include <random>

namespace host_pool_test {
namespace {

using shardine::detail::HostPool;

TEST(HostPool, BlocksAreAlignedKeepTheirBytesAndMergeAgain) {
  HostPool pool;
  void* const first = pool.allocate(HostPool::kSmallest);
  ASSERT_TRUE(pool.release(first));
  std::mt19937 random(0);  // NOLINT(*-msc*,*-seed): the same cases each time
  std::map<uint8_t, std::span<uint8_t>> living;
  const auto release = [&](uint8_t mark) {
    const std::span<uint8_t> block = living.extract(mark).mapped();
    EXPECT_EQ(block.front(), mark);
    EXPECT_EQ(std::memcmp(block.data(), block.data() + 1, block.size() - 1), 0);
    EXPECT_TRUE(pool.release(block.data()));
  };
  for (int turn = 0; turn < 400; ++turn) {
    const auto mark = static_cast<uint8_t>(1 + (random() % 24));
    if (living.contains(mark)) {
      release(mark);
    } else {
      const size_t bytes = HostPool::kSmallest + (random() % 200'000);
      living[mark] = {static_cast<uint8_t*>(pool.allocate(bytes)), bytes};
      EXPECT_EQ(reinterpret_cast<uintptr_t>(living[mark].data()) % 64, 0);
      std::memset(living[mark].data(), mark, bytes);
    }
    if (turn % 50 == 0) {
      pool.trim();
    }
  }
  while (!living.empty()) {
    release(living.begin()->first);
  }
  EXPECT_EQ(pool.allocate(HostPool::kLargest), first);
  int stranger = 0;
  EXPECT_FALSE(pool.release(&stranger));
}

TEST(HostPool, ATensorOutlivesItsScopeAndCanGrow) {
  at::Tensor tensor;
  {
    const shardine::detail::HostPoolScope scope;
    tensor = at::arange(100'000);
  }
  shardine::detail::host_pool().trim();
  tensor.resize_({200'000});
  EXPECT_TRUE(tensor.slice(0, 0, 100'000).equal(at::arange(100'000)));
}

TEST(HostPool, ALastingTensorIsNotFromThePool) {
  const shardine::detail::HostPoolScope scope;
  const shardine::detail::LastingTensorScope lasting;
  const at::Tensor tensor = at::empty({100'000});
  EXPECT_FALSE(shardine::detail::host_pool().release(tensor.data_ptr()));
}

}  // namespace
}  // namespace host_pool_test
