#include "comm/neighbours.h"
#include "frontend/launch/job.h"
#include "reference.h"
#include "sharding/shard_spec.h"

namespace {

TEST(Group, TakesAsANeighbourOnlyWhoBringsItsToken) {
  using shardine::detail::Neighbours;
  const auto name = [](int rank) { return c10::str("test-", ::getpid(), "-", rank); };
  Neighbours first(name(0), "secret", 0, 3);
  Neighbours stranger(name(1), "public", 1, 3);
  Neighbours member(name(2), "secret", 2, 3);
  for (Neighbours* caller : {&stranger, &member}) {
    caller->connect({name(0), name(1), name(2)});
  }
  first.accept();
  EXPECT_EQ(first.ranks(), std::vector({0, 2}));
}

TEST(Group, UsesTheTransportThatWasAskedFor) {
  const char* sharing = std::getenv("SHARDINE_SHARED_MEMORY");
  const char* near =
      std::getenv("IS_FIRST_HOST") != nullptr ? "shared memory and gloo" : "shared memory";
  const std::string_view remote = sharing != nullptr && *sharing == '0' ? "gloo" : near;
  EXPECT_EQ(world().transport(), world().size() == 1 ? "solo" : remote);
}

TEST(Group, KnowsItsLocalRank) {
  // tests/support/two_hosts runs two ranks on each host, and does not tell them.
  const bool has_two_hosts = std::getenv("IS_FIRST_HOST") != nullptr;
  EXPECT_EQ(world().local_rank(), has_two_hosts ? world().rank() % 2 : world().rank());
  EXPECT_EQ(shardine::Group().local_rank(), 0);
}

TEST(Group, SumsAsAFixedTree) {
  const auto term = [](int rank) {
    return at::randn({700'001}, at::make_generator<at::CPUGeneratorImpl>(rank));
  };
  const std::array<at::Tensor, 4> trees{term(0), term(0) + term(1), (term(0) + term(1)) + term(2),
                                        (term(0) + term(1)) + (term(2) + term(3))};
  EXPECT_TRUE(world().sum(term(world().rank())).equal(trees.at(world().size() - 1)));
}

TEST(Group, BroadcastsATensorOfAnyStrides) {
  const int last = world().size() - 1;
  const auto values = [](int rank) { return (at::arange(6).view({2, 3}) + rank).t(); };
  EXPECT_TRUE(world().broadcast(values(world().rank()), last).equal(values(last)));
  EXPECT_TRUE(
      throws_with([] { std::ignore = world().broadcast(at::ones(1), 99); }, {"no rank 99"}));
}

TEST(Group, NamesBothOperationsWhenRanksDisagreeAndStaysUsable) {
  if (world().size() > 1) {
    EXPECT_TRUE(throws_with(
        [] { world().rank() == 1 ? void(world().sum(at::ones(3))) : world().barrier(); },
        {"rank 0 is in a barrier", "rank 1 is in a sum of float[3]"}));
  }
  EXPECT_EQ(world().sum(at::ones({})).item<int>(), world().size());
}

TEST(Shard, IsSplitAsChunkSplits) {
  for (const int64_t rows : {0, 1, 2, 5, 7}) {
    const auto full = at::arange(rows * 3).view({rows, 3});
    const auto chunks = full.chunk(world().size());
    const auto own =
        world().rank() < std::ssize(chunks) ? chunks[world().rank()] : full.slice(0, 0, 0);
    const shardine::Shard shard(own, full.sizes(), world());
    EXPECT_TRUE(shard.whole().equal(full));
    EXPECT_TRUE(full.narrow(0, shard.first_row(), own.size(0)).equal(own));
  }
  EXPECT_TRUE(throws_with([] { return shardine::Shard(at::ones({9, 3}), {4, 3}, world()); },
                          {"got [9, 3]"}));
}

TEST(ShardSpec, FollowsTheOrderOfItsMesh) {
  using shardine::detail::RankMesh;
  using Ranks = std::vector<int>;
  // Two replicas, [4, 0, 5] and [2, 3, 1], as rank 1 sees them.
  const shardine::detail::ShardSpec spec({7, 2}, RankMesh(1, {4, 0, 5, 2, 3, 1}, 3));
  EXPECT_EQ(spec.shard_group().ranks(), (Ranks{2, 3, 1}));
  EXPECT_EQ(spec.replica_group().ranks(), (Ranks{5, 1}));
  EXPECT_EQ(spec.replica_group(0).peers(), (Ranks{3}));
  EXPECT_TRUE(at::IntArrayRef(spec.box().offsets).equals({6, 0}));
  EXPECT_TRUE(at::IntArrayRef(spec.box().sizes).equals({1, 2}));
  const at::Tensor full = at::arange(14).view({7, 2});
  EXPECT_TRUE(spec.shard_of(full, 0).equal(full.chunk(3)[1]));
  EXPECT_TRUE(spec.resharded(1).shard_of(full).equal(full));
}

TEST(Launch, FindsTheFirstHostOfASlurmList) {
  EXPECT_EQ(shardine::detail::first_host("gpu[01-04,07],login"), "gpu01");
  EXPECT_EQ(shardine::detail::first_host("a-1,b-2"), "a-1");
  EXPECT_EQ(shardine::detail::first_host("r[3,5]-n[10-12].ib"), "r3-n10.ib");
}

}  // namespace
