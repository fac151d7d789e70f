#include "reference.h"

#include <torch/nn/utils/clip_grad.h>

namespace {

using at::Tensor;

TEST(Loops, AccumulateWithSyncOffForTheMiddleBatch) {
  expect_reference(mlp, [](const Trainee& trainee) {
    auto optimizer = trainee.sgd();
    for (int step = 0; step < 2; ++step) {
      optimizer.zero_grad();
      for (int part = 0; part < 3; ++part) {
        trainee.set_sync(part != 1);
        trainee.loss((3 * step) + part).backward();
      }
      optimizer.step();
    }
  });
}

TEST(Loops, ClipToTheReferenceNormOnEveryRank) {
  for (const double type : {2.0, 1.0, 3.5, 0.0, double{INFINITY}}) {
    const Trainee expected = reference_trainee(unsharded(mlp));
    const Trainee actual = sharded_trainee(sharded(mlp));
    expected.loss(0).backward();
    actual.loss(0).backward();
    // LibTorch counts the tensors for p = 0; all six have a nonzero element.
    const double norm =
        nn::utils::clip_grad_norm_(shardine::local_tensors(expected.parameters), 0.01, type);
    EXPECT_GT(norm, 0.01);
    EXPECT_NEAR(shardine::clip_grad_norm_(actual.parameters, 0.01, {.norm_type = type}), norm,
                norm * 1e-5);
    expect_same_weights(actual, expected, 1e-7);
  }
}

TEST(Loops, SkipTheStepOnAllRanksWhenOneOverflows) {
  const Trainee trainee = sharded_trainee(sharded(mlp));
  shardine::optim::AdamW optimizer(trainee.parameters);
  shardine::GradScaler scaler({.init_scale = 1024});
  Tensor before;
  for (const bool overflows : {false, true}) {
    before = trainee.parameters[0].whole();
    optimizer.zero_grad();
    scaler.scale(trainee.loss(0)).backward();
    if (overflows && world().rank() == world().size() - 1) {
      trainee.parameters[0].local().grad()[0][0].fill_(INFINITY);
    }
    EXPECT_EQ(scaler.step(optimizer), !overflows);
    scaler.update();
  }
  EXPECT_EQ(scaler.get_scale(), 512);
  EXPECT_TRUE(trainee.parameters[0].whole().equal(before));
  EXPECT_EQ(optimizer.state_dict().state[0].at("step").item<int>(), 1);
}

TEST(Loops, ScaleTheLossForOursAndForAStockOptimizer) {
  const Trainee expected = reference_trainee(unsharded(mlp));
  plain_loop(expected);
  for (const bool is_stock : {false, true}) {
    const Trainee actual = sharded_trainee(sharded(mlp));
    shardine::optim::SGD ours(actual.parameters, {.lr = 0.1, .momentum = 0.9});
    auto stock = actual.sgd();
    shardine::GradScaler scaler({.growth_interval = 2});
    for (int step = 0; step < 3; ++step) {
      ours.zero_grad();
      scaler.scale(actual.loss(step)).backward();
      if (!is_stock && step == 2) {
        scaler.unscale_(ours);
      }
      EXPECT_TRUE(is_stock ? scaler.step(stock, actual.parameters) : scaler.step(ours));
      scaler.update();
    }
    EXPECT_EQ(scaler.get_scale(), 131072);
    expect_same_weights(actual, expected);
  }
}

TEST(Loops, SumTwoForwardsInTwoBackwardsOrInOne) {
  expect_reference(mlp, [](const Trainee& trainee) {
    const Tensor first = trainee.loss(0);
    const Tensor second = trainee.loss(1);
    first.backward({}, /*retain_graph=*/true);
    second.backward();
    (first + trainee.loss(2) + trainee.loss(3)).backward();
  });
}

TEST(Loops, LetTwoOptimizersTakeTurns) {
  expect_reference(mlp, [](const Trainee& trainee) {
    const auto middle = trainee.parameters.begin() + 3;
    std::array optimizers{
        shardine::optim::SGD(std::vector(trainee.parameters.begin(), middle), {.lr = 0.1}),
        shardine::optim::SGD(std::vector(middle, trainee.parameters.end()), {.lr = 0.2})};
    for (size_t step = 0; step < 4; ++step) {
      for (size_t i = 0; i < trainee.parameters.size(); ++i) {
        trainee.parameters[i].local().set_requires_grad(i / 3 == step % 2);
      }
      optimizers.at(step % 2).zero_grad();
      trainee.loss(static_cast<int>(step)).backward();
      optimizers.at(step % 2).step();
    }
  });
}

TEST(Loops, LoseNoWriteOfTwoOptimizersOverTheSameParameters) {
  expect_reference(mlp, [](const Trainee& trainee) {
    shardine::optim::SGD ours(trainee.parameters, {.lr = 0.05});
    auto stock = trainee.sgd();
    for (int step = 0; step < 3; ++step) {
      ours.zero_grad();
      trainee.loss(step).backward();
      ours.step();
      stock.step();
    }
  });
}

TEST(Loops, RaiseAutogradsErrorForAStaleGraphAndGoOn) {
  expect_reference(mlp, [](const Trainee& trainee) {
    shardine::optim::SGD optimizer(trainee.parameters, {.lr = 0.1});
    trainee.loss(0).backward();
    const Tensor stale = trainee.loss(1);
    optimizer.step();
    EXPECT_TRUE(throws_with([&] { stale.backward(); }, {"modified by an inplace operation"}));
    plain_loop(trainee);
  });
}

TEST(Loops, NeverOverwriteAGradientThatIsKept) {
  const Trainee trainee = sharded_trainee(sharded(mlp));
  auto optimizer = trainee.sgd();
  std::vector<std::pair<Tensor, Tensor>> kept;
  for (int step = 0; step < 4; ++step) {
    trainee.loss(step).backward();
    const Tensor gradient = trainee.parameters[0].local().grad();
    kept.emplace_back(step % 2 == 0 ? gradient : gradient.detach(), gradient.clone());
    optimizer.step();
    optimizer.zero_grad();
  }
  for (const auto& [gradient, copy] : kept) {
    EXPECT_TRUE(gradient.equal(copy));
  }
}

TEST(Loops, DifferentiateTwice) {
  expect_reference([](Net& net) {
    return [forward = mlp(net)](const Tensor& x, int rank) {
      const Tensor input = x.clone().requires_grad_();
      return torch::autograd::grad({forward(input, rank).sum()}, {input}, {}, true,
                                   /*create_graph=*/true)[0];
    };
  });
}

TEST(Loops, EvaluateBetweenStepsInInferenceMode) {
  expect_reference(mlp, [](const Trainee& trainee) {
    for (int round = 0; round < 2; ++round) {
      {
        const c10::InferenceMode inference;
        EXPECT_FALSE(trainee.loss(9).requires_grad());
      }
      plain_loop(trainee);
    }
  });
}

TEST(Loops, BackpropagateThroughTwoModels) {
  const auto first = sharded(mlp);
  const auto second = sharded(mlp);
  const auto expected = std::array{unsharded(mlp), unsharded(mlp)};
  second(first(batch_of(0, world().rank()), 0), 0).sum().backward();
  for (int rank = 0; rank < world().size(); ++rank) {
    (expected[1]->forward(expected[0]->forward(batch_of(0, rank), 0), 0).sum() / world().size())
        .backward();
  }
  expect_same_weights(sharded_trainee(first), reference_trainee(expected[0]));
  expect_same_weights(sharded_trainee(second), reference_trainee(expected[1]));
}

TEST(Loops, ZeroGradDiscardsABatchThatIsNotReducedYet) {
  for (const bool has_reduced : {false, true}) {
    for (const bool is_stock : {false, true}) {
      expect_reference(mlp, [=](const Trainee& trainee) {
        trainee.set_sync(has_reduced);
        trainee.loss(0).backward();
        trainee.set_sync(false);
        trainee.loss(1).backward();
        is_stock ? trainee.sgd().zero_grad() : shardine::optim::SGD(trainee.parameters).zero_grad();
        trainee.set_sync(true);
        trainee.loss(2).backward();
      });
    }
  }
}

TEST(Loops, AnUnreducedGradientCannotBeSteppedAndGoesWithTheModulesZeroGrad) {
  const shardine::MixedPrecisionPolicy wide{.reduce_dtype = at::kDouble};
  for (const shardine::MixedPrecisionPolicy& policy : {shardine::MixedPrecisionPolicy(), wide}) {
    const auto model = sharded(mlp, {.mp_policy = policy});
    const Trainee actual = sharded_trainee(model);
    actual.loss(0).backward();
    actual.set_sync(false);
    actual.loss(1).backward();
    EXPECT_TRUE(throws_with([&] { shardine::optim::SGD(actual.parameters).step(); },
                            {"is not reduced yet"}));
    model.module().zero_grad();
    actual.set_sync(true);
    actual.loss(2).backward();
    const Trainee expected = reference_trainee(unsharded(mlp));
    expected.loss(2).backward();
    expect_same_weights(actual, expected);
  }
}

}  // namespace
