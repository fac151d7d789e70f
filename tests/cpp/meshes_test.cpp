// Subgroups, and other sharded dimensions than the first.

#include "folder.h"
#include "reference.h"
#include "sharding/shard_spec.h"

#include <random>

namespace {

shardine::ShardOptions by_last_dim() {
  return {.shard_dim = [](const std::string& /*name*/, at::IntArrayRef /*shape*/) { return -1; }};
}

TEST(ShardDim, TrainsAsTheUnshardedModelDoes) {
  expect_reference(mlp, plain_loop, 1e-5, by_last_dim());
  const auto model = sharded(mlp, by_last_dim());
  const shardine::Shard weight = model.parameters()[0];
  EXPECT_EQ(weight.dim(), 1);
  EXPECT_TRUE(weight.local().is_contiguous());
  EXPECT_TRUE(weight.local().equal(
      unsharded(mlp)->parameters()[0].narrow(1, weight.first_row(), weight.local().size(1))));
}

TEST(ShardDim, ThatAParameterLacksIsRefusedByName) {
  const auto shard = [] { sharded(mlp, {.shard_dim = [](auto&&...) { return 1; }}); };
  EXPECT_TRUE(throws_with(shard, {"'head.bias'", "on dim 1", "from 0 to 0"}));
}

TEST(ShardDim, ThePackedFormIsTheShardsOneAfterTheOther) {
  std::mt19937 random(0);  // NOLINT(*-msc*,*-seed): the same cases each time
  for (int round = 0; round < 100; ++round) {
    const auto below = [&](int end) { return static_cast<int>(random() % end); };
    const at::Tensor full = at::randn({below(4), below(8), 1 + below(3)});
    std::vector<int> ranks(1 + below(5));
    std::iota(ranks.begin(), ranks.end(), 0);
    const int count = static_cast<int>(ranks.size());
    const shardine::detail::ShardSpec spec(full.sizes(), {0, ranks, count}, below(3));
    std::vector<at::Tensor> shards;
    for (const at::Tensor& chunk : full.chunk(count, spec.dim())) {
      shards.push_back(chunk.flatten());
    }
    const at::Tensor packed = at::zeros(full.numel());
    for (const auto& twins : spec.twins_in(packed, full)) {
      twins.packed.copy_(twins.full);
    }
    EXPECT_TRUE(packed.equal(at::cat(shards))) << full.sizes() << spec.text();
  }
}

TEST(ShardDim, AGradientHasItsParametersGradDtype) {
  nn::Linear layer(1, 4);
  layer->to(at::kBFloat16);
  layer->weight.set_grad_dtype(at::kFloat);
  const auto model = shardine::shard(layer, world());
  model(at::ones({1, 1}, at::kBFloat16)).sum().backward();
  EXPECT_TRUE(is_close(model.parameters()[0].grad().whole(), at::ones({4, 1})));
  EXPECT_EQ(model.parameters()[1].local().grad().scalar_type(), at::kBFloat16);
}

class Subgroups : public InFolder {};

TEST_F(Subgroups, TrainApartAndTheirCheckpointOpensUnderAnotherLayout) {
  const int rank = world().rank();
  const shardine::Group half = world().split(rank % 2, -rank);
  ASSERT_EQ(half.size(), (world().size() + 1 - (rank % 2)) / 2);
  EXPECT_EQ(half.rank(), (world().size() - 1 - rank) / 2);
  EXPECT_EQ(half.local_rank(), world().local_rank());
  EXPECT_EQ(half.split(0).sum(at::ones(1)).item<int>(), half.size());

  // Each half has one stage of a model, and takes as many steps as it likes.
  const auto stages = [](const std::vector<int>& indices) {
    auto net = std::make_shared<Net>();
    for (const int index : indices) {
      torch::manual_seed(index);
      auto layer = net->add(std::to_string(index), nn::Linear(5, 3));
      net->body = [layer](const at::Tensor& x, int /*rank*/) mutable { return layer(x); };
    }
    return net;
  };
  const auto model = shardine::shard(stages({rank % 2}), half, by_last_dim());
  shardine::optim::SGD optimizer(model.parameters(), {.lr = 0.1, .momentum = 0.9});
  for (int step = 0; step <= rank % 2; ++step) {
    model(batch_of(step, 0), 0).sum().backward();
    optimizer.step();
  }
  shardine::save(folder, {{"model", model}, {"optimizer", optimizer}}, {.group = world()});

  const auto whole =
      shardine::shard(stages(world().size() > 1 ? std::vector{0, 1} : std::vector{0}), world());
  shardine::optim::SGD resumed(whole.parameters(), {});
  shardine::load(folder, {{"model", whole}, {"optimizer", resumed}});
  for (const shardine::Shard& shard : whole.parameters()) {
    shard.local().mutable_grad() = at::zeros_like(shard.local());
  }
  resumed.step();
  for (const shardine::Shard& shard : model.parameters()) {
    shard.local().grad().zero_();
  }
  optimizer.step();  // by the momentum alone
  std::vector<at::Tensor> all;
  for (const shardine::Shard& shard : whole.parameters()) {
    all.push_back(shard.whole());
  }
  EXPECT_TRUE(all[2 * (rank % 2UL)].equal(model.parameters()[0].whole()));
}

}  // namespace
