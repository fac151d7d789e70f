#include "reference.h"

namespace {

Net::Forward with_tie_and_nesting(Net& net) {
  auto embedding = net.add_unit("embedding", nn::Linear(5, 5));
  net.register_parameter("tied", embedding.module().weight);
  auto inner = net.add_net("inner", mlp);
  return [=](const at::Tensor& x, int rank) { return inner(embedding(x), rank); };
}

shardine::Sharded<Net> built(const Build& build, const shardine::ShardOptions& options = {}) {
  torch::manual_seed(world().rank());
  return shardine::shard([&] { return Net::make(build); }, world(), options);
}

TEST(Building, ABuilderStartsFromTheUnshardedModelsWeights) {
  const Trainee expected = reference_trainee(unsharded(with_tie_and_nesting));
  plain_loop(expected);
  for (const shardine::ShardOptions& options : std::vector<shardine::ShardOptions>{
           {}, {.strategy = shardine::Strategy::kDdp}, {.shard_dim = [](auto&&, auto&&) {
             return -1;
           }}}) {
    const Trainee actual = sharded_trainee(built(with_tie_and_nesting, options));
    plain_loop(actual);
    expect_same_weights(actual, expected);
  }
  const auto on_device = built(mlp, {.device = accelerator()});
  EXPECT_TRUE(is_close(on_device(batch_of(0, 0).to(accelerator()), 0).cpu(),
                       unsharded(mlp)->forward(batch_of(0, 0), 0)));
}

TEST(Building, AUnitIsFreedAsItIsMadeAndCannotBeUsed) {
  const Build build = [](Net& net) -> Net::Forward {
    const nn::Linear layer(5, 5);
    const auto memory = layer->weight.storage().getWeakStorageImpl();
    net.add_unit("layer", layer);
    EXPECT_TRUE(memory.expired());
    nn::init::zeros_(layer->weight);
    return {};
  };
  EXPECT_TRUE(throws_with([&] { return built(build); }, {"'weight'", "initialize()"}));
  const Build fails_alone = [](Net& net) {
    return world().rank() == 0 ? throw std::runtime_error("no config") : mlp(net);
  };
  EXPECT_TRUE(throws_with([&] { return built(fails_alone); }, {"no config"}));
  EXPECT_FALSE(at::globalContext().deterministicAlgorithms());
}

TEST(Building, InitializeDoesWhatApplyDoesToTheUnshardedModel) {
  const auto initialize = [](nn::Module& module) {
    if (auto* layer = module.as<nn::Linear>()) {
      nn::init::xavier_normal_(layer->weight);
      layer->bias.copy_(layer->weight.sum(1));
    }
  };
  const auto expected = unsharded(mlp);
  {
    const c10::NoGradGuard no_grad;
    expected->apply([&](nn::Module& module) {
      auto* unit = module.as<shardine::Unit<nn::Linear>>();
      initialize(unit != nullptr ? *unit->wrapped : module);
    });
  }
  const auto model = built(mlp, {.mp_policy = {.param_dtype = at::kBFloat16}});
  model.initialize(initialize);
  expect_same_weights(sharded_trainee(model), reference_trainee(expected), 0);
  EXPECT_TRUE(is_close(model(batch_of(0, 0), 0).to(at::kFloat),
                       expected->forward(batch_of(0, 0), 0), 0.05));
}

TEST(Building, AWeightThatWasLeftEmptyIsNamed) {
  const auto model = built([](Net& net) -> Net::Forward {
    return net.add_net("block", [](Net& inner) -> Net::Forward {
      return [gain = inner.register_parameter("gain", at::empty({8, 5}))](
                 const at::Tensor& x, int) { return x * gain[0]; };
    });
  });
  EXPECT_TRUE(throws_with([&] { return model(batch_of(0, 0), 0); }, {"'block.gain'", "empty()"}));
  model.initialize(
      [](nn::Module& module) { std::ranges::for_each(module.parameters(false), nn::init::ones_); });
  EXPECT_TRUE(model(batch_of(0, 0), 0).equal(batch_of(0, 0)));
}

}  // namespace
