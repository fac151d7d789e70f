#include "folder.h"
#include "reference.h"

#include <ATen/FunctionalTensorWrapper.h>

namespace {

using Values = InFolder;

int64_t number_at(const std::filesystem::path& path) {
  int64_t number = -1;
  shardine::load(path, {{"number", number}});
  return number;
}

TEST_F(Values, AreEachRanksOwnInAStateWithNothingSharded) {
  const int rank = world().rank();
  for (const bool is_async : {false, true}) {
    const shardine::State state{{"number", rank + 10}, {"seen", at::full({2}, rank)}};
    if (is_async) {
      shardine::async_save(folder, state).wait();
    } else {
      shardine::save(folder, state);
    }
    const at::Tensor seen = at::full({2}, -1);
    shardine::load(folder, {{"seen", seen}});
    EXPECT_TRUE(seen.equal(at::full({2}, rank)));
    EXPECT_EQ(number_at(folder), rank + 10);
  }
}

TEST_F(Values, MayBeSavedByOneRankAloneOrByEachToItsOwnPath) {
  const int rank = world().rank();
  for (const int saver : {0, world().size() - 1}) {
    if (rank == saver) {
      shardine::save(folder / "one", {{"number", saver + 5}});
    }
    EXPECT_EQ(world().sum(torch::tensor(1)).item<int>(), world().size());
    EXPECT_EQ(number_at(folder / "one"), saver + 5);
    world().barrier();
  }
  shardine::save(folder / c10::str("own-", rank), {{"number", rank}});
  EXPECT_EQ(number_at(folder / c10::str("own-", rank)), rank);
  world().barrier();

  if (rank == 0) {
    shardine::save(folder / "first", {{"number", 7}});
  }
  shardine::save(folder / "all", {{"number", rank}});
  EXPECT_EQ(number_at(folder / "all"), rank);
  EXPECT_EQ(number_at(folder / "first"), 7);
}

// tests/python/checkpoint/test_values.py runs this, in a job of its own.
TEST(LastValues, DISABLED_AreSavedByRankZeroAfterTheOthersHaveEnded) {
  const char* path = std::getenv("SHARDINE_TEST_CHECKPOINT");
  ASSERT_NE(path, nullptr);
  for (int number = 1; world().rank() == 0 && number <= 2; ++number) {
    shardine::save(path, {{"number", number}});
  }
}

TEST_F(Values, AreRefusedWhereSomeRanksWouldOverwriteEachOther) {
  if (world().size() < 3) {
    GTEST_SKIP() << "it takes two ranks that save and one that does not";
  }
  if (world().rank() < 2) {
    EXPECT_TRUE(throws_with([&] { shardine::save(folder, {{"number", 1}}); }, {"`.group`"}));
  }
  world().barrier();
  EXPECT_FALSE(std::filesystem::exists(folder));
}

TEST_F(Values, RefuseTensorsWithoutMemoryOfTheirOwnByName) {
  const shardine::SaveOptions together{.group = world()};
  shardine::save(folder, {{"odd", at::ones({4, 4})}}, together);
  const at::Tensor freed = at::ones({4, 4});
  freed.storage().unsafeGetStorageImpl()->reset();
  for (const at::Tensor& odd :
       {freed, at::_efficientzerotensor({4, 4}), at::eye(4).to_sparse(), at::eye(4).to_sparse_csr(),
        at::quantize_per_tensor(at::eye(4), 0.1, 0, at::kQInt8),
        at::functionalization::impl::to_functional_tensor(at::eye(4))}) {
    nn::Module module;
    module.register_buffer("odd", odd);
    EXPECT_TRUE(throws_with([&] { shardine::save(folder, {{"odd", odd}}, together); }, {"'odd'"}));
    EXPECT_TRUE(throws_with([&] { shardine::load(folder, {{"odd", odd}}); }, {"'odd'"}));
    EXPECT_TRUE(
        throws_with([&] { shardine::save(folder, {{"m", module}}, together); }, {"'m.odd'"}));
  }
  EXPECT_TRUE(throws_with([&] { shardine::save(folder, {{"text", "\xff"}}, together); },
                          {"'text'", "UTF-8"}));
}

}  // namespace
