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

TEST_F(Divergence, RanksMaySkipRepeatAndReorderUnits) {
  for (const std::string_view of_rank_1 : {"aaab", "ba", "a", ""}) {
    expect_reference([&](Net& net) {
      return [&, stem = net.add("stem", nn::Linear(5, 5)),
              layers = Layers{net.add_unit("a", nn::Linear(5, 5)),
                              net.add_unit("b", nn::Linear(5, 5))}](Tensor x, int rank) mutable {
        x = stem(x);
        for (const char name : rank == 1 ? of_rank_1 : "ab") {
          x = layers.at(name - 'a')(x).tanh();
        }
        return x;
      };
    });
  }
}

TEST_F(Divergence, RanksMayEvaluateAloneWithAllTheWeights) {
  const Build build = [](Net& net) {
    return [first = net.add_unit("first", nn::Linear(5, 5)),
            norm = net.add("norm", nn::BatchNorm1d(5))](const Tensor& x, int) mutable {
      return norm(first(x));
    };
  };
  for (const auto strategy : {shardine::Strategy::kFull, shardine::Strategy::kDdp}) {
    const auto model = sharded(build, {.strategy = strategy});
    plain_loop(sharded_trainee(model));
    const torch::NoGradGuard no_grad;
    const auto plain = unsharded(build);
    auto tensors = plain->named_parameters();
    tensors.update(plain->named_buffers());
    model.full_tensors([&](const auto& name, const Tensor& full) { tensors[name].copy_(full); });
    EXPECT_EQ(model.full_state_dict().size(), world().rank() == 0 ? tensors.size() : 0);
    plain->eval();
    model.module().eval();
    if (strategy == shardine::Strategy::kFull) {
      model.unshard();
    }
    for (int step = 0; step < world().rank(); ++step) {
      EXPECT_TRUE(
          is_close(model(batch_of(step, 0), 0), plain->forward(batch_of(step, 0), 0), 1e-5));
    }
    world().barrier();
    model.reshard();
  }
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
