#include "reference.h"

namespace {

using at::Tensor;

/// Each test checks the error on every rank, and then that the model still trains.
class Divergence : public testing::Test {
 protected:
  using Layers = std::array<shardine::Unit<nn::Linear>, 2>;

  void SetUp() override {
    if (world().size() == 1) {
      GTEST_SKIP() << "one rank cannot diverge";
    }
  }

  /// On rank 1, `odd` takes the place of the forward in the first step.
  static void expect_error(const std::function<Tensor(const Layers&, const Tensor&)>& odd,
                           std::initializer_list<std::string_view> on_rank_1,
                           std::initializer_list<std::string_view> on_others) {
    bool diverges = world().rank() == 1;
    const Build build = [&](Net& net) {
      return [&, layers = Layers{net.add_unit("a", nn::Linear(5, 5)),
                                 net.add_unit("b", nn::Linear(5, 5))}](const Tensor& x, int) {
        return diverges ? odd(layers, x) : layers[1](layers[0](x));
      };
    };
    const Trainee actual = sharded_trainee(sharded(build));
    EXPECT_TRUE(throws_with([&] { actual.loss(0).backward(); }, diverges ? on_rank_1 : on_others));
    diverges = false;
    const Trainee expected = reference_trainee(unsharded(build));
    plain_loop(expected);
    plain_loop(actual);
    expect_same_weights(actual, expected);
  }
};

TEST_F(Divergence, NamesAUnitThatIsCalledUnevenly) {
  const auto parts = {std::string_view("rank 0 entered unit 'b'"),
                      std::string_view("rank 1 entered unit 'a'")};
  expect_error([](const Layers& layers,
                  const Tensor& x) { return layers[1](layers[0](layers[0](layers[0](x)))); },
               parts, parts);
}

TEST_F(Divergence, NamesUnitsInAnotherOrder) {
  const auto parts = {std::string_view("rank 0 entered unit 'a'"),
                      std::string_view("rank 1 entered unit 'b'")};
  expect_error([](const Layers& layers, const Tensor& x) { return layers[0](layers[1](x)); }, parts,
               parts);
}

TEST_F(Divergence, TellsTheOthersOfAnErrorInForward) {
  expect_error([](const Layers& layers, const Tensor& x) { return layers[1](layers[0](x).t()); },
               {"cannot be multiplied"}, {"rank 1 failed", "unit 'b'", "cannot be multiplied"});
}

TEST_F(Divergence, TellsTheOthersOfAnErrorInBackward) {
  expect_error(
      [](const Layers& layers, const Tensor& x) {
        const Tensor hidden = layers[0](x);
        hidden.register_hook([](const Tensor&) -> Tensor { throw std::runtime_error("bad hook"); });
        return layers[1](hidden);
      },
      {"bad hook"}, {"rank 1 failed in a backward", "unit 'b'"});
}

TEST_F(Divergence, NamesARankThatSkipsTheBackward) {
  const Trainee trainee = sharded_trainee(sharded(mlp));
  const Tensor loss = trainee.loss(0);
  EXPECT_TRUE(throws_with([&] { world().rank() == 1 ? void(trainee.loss(1)) : loss.backward(); },
                          {"rank 0 is in a backward", "rank 1 is in the forward of unit 'Net'"}));
}

TEST_F(Divergence, NamesAWeightThatOneRankFreezes) {
  const Trainee trainee = sharded_trainee(sharded(mlp));
  trainee.parameters[2].local().set_requires_grad(world().rank() != 1);
  EXPECT_TRUE(throws_with([&] { trainee.loss(0); },
                          {"rank 1 has 'second.weight' of unit 'second' as frozen"}));
}

TEST_F(Divergence, NamesARankWithSyncOff) {
  const Trainee trainee = sharded_trainee(sharded(mlp));
  trainee.set_sync(world().rank() != 1);
  EXPECT_TRUE(throws_with([&] { trainee.loss(0).backward(); }, {"rank 1 has gradient sync off"}));
}

TEST_F(Divergence, RefusesDifferentModelsAndLeavesThemUnsharded) {
  const nn::Linear layer(5, world().rank() == 1 ? 6 : 7);
  EXPECT_TRUE(
      throws_with([&] { return shardine::shard(layer, world()); },
                  {"rank 0 has 'weight' as float[7, 5]", "rank 1 has 'weight' as float[6, 5]"}));
  EXPECT_TRUE(layer->weight.isfinite().all().item<bool>());
}

}  // namespace
