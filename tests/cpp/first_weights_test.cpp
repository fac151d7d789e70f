#include "reference.h"

namespace {

Net::Forward on_meta(Net& net) {
  auto weight = net.register_parameter("weight", at::empty({7, 5}, at::kMeta));
  auto order = net.register_buffer("order", at::empty({7}, at::device(at::kMeta).dtype(at::kLong)));
  return [=](const at::Tensor& x, int) { return at::linear(x, weight.index_select(0, order)); };
}

TEST(FirstWeights, TheFirstForwardNamesWhatWasNeverFilled) {
  const auto model = sharded(on_meta);
  const auto forward = [&] { return model(batch_of(0, 0), 0); };
  EXPECT_TRUE(throws_with(forward, {"the buffer 'order'", "meta"}));
  model.module().buffers()[0].copy_(at::arange(7));
  const at::Tensor local = model.parameters()[0].local().detach();
  local.slice(1, 1).fill_(1);
  EXPECT_TRUE(throws_with(forward, {"the weight 'weight'", "meta"}));
  local.fill_(1);
  EXPECT_TRUE(is_close(forward(), at::linear(batch_of(0, 0), at::ones({7, 5}))));
}

TEST(FirstWeights, ARandomFillOfAShardDrawsWhatTheFullTensorWould) {
  const auto model = sharded(on_meta);
  model.module().buffers()[0].zero_();
  const std::vector<void (*)(const at::Tensor&)> fills{
      [](const at::Tensor& weight) { nn::init::normal_(weight, 1, 2); },
      [](const at::Tensor& weight) { nn::init::kaiming_uniform_(weight); },
      [](const at::Tensor& weight) { weight.data().bernoulli_(0.3); },
      [](const at::Tensor& weight) { weight.detach().flatten().exponential_(); },
      [](const at::Tensor& weight) { weight.detach().copy_(at::randn_like(weight)); }};
  for (const at::ScalarType dtype : {at::kFloat, at::kFloat, at::kDouble}) {
    model.to(dtype);
    for (const auto& fill : fills) {
      const at::Tensor expected = at::empty({7, 5}, dtype);
      torch::manual_seed(3);
      fill(expected);
      torch::manual_seed(3);
      fill(model.parameters()[0].local());
      EXPECT_TRUE(model.parameters()[0].whole().equal(expected));
    }
    model(batch_of(0, 0, dtype), 0);  // which moves the shard
  }
}

TEST(FirstWeights, OtherRandomFillsDifferBetweenShards) {
  const auto model = sharded([](Net& net) -> Net::Forward {
    net.register_parameter("weight", at::zeros({world().size(), 128}));
    return {};
  });
  const std::vector<void (*)(const at::Tensor&)> fills{
      [](const at::Tensor& weight) { weight.slice(1, 1).normal_(); },
      [](const at::Tensor& weight) { weight.bernoulli_(at::full(weight.sizes(), 0.5)); },
      [](const at::Tensor& weight) { weight.copy_(at::randint_like(weight, 9)); }};
  for (const auto& fill : fills) {
    torch::manual_seed(3);
    fill(model.parameters()[0].local().detach());
    const at::Tensor rows = model.parameters()[0].whole();
    EXPECT_EQ(std::get<0>(at::unique_dim(rows, 0)).size(0), world().size());
  }
}

TEST(FirstWeights, AViewFromBeforeShardingThrowsOnceItIsStaleOrWritten) {
  const auto net = unsharded(mlp);
  const at::Tensor read = net->parameters()[0].detach();
  const at::Tensor written = net->parameters()[1].data();
  const at::Tensor first = read.clone();
  const Trainee trainee = sharded_trainee(shardine::shard(net, world()));
  trainee.loss(0);
  EXPECT_TRUE(read.equal(first));
  written.add_(1);
  EXPECT_TRUE(throws_with([&] { trainee.loss(0); }, {"'first.bias'", "was written"}));
  plain_loop(trainee);
  EXPECT_TRUE(throws_with([&] { return read.sum(); }, {"'first.weight'", "before sharding"}));
}

}  // namespace
