// The rules themselves are compared with torch.optim in tests/python/optim.

#include "reference.h"

#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

namespace {

using at::Tensor;
namespace optim = shardine::optim;

TEST(Optimizer, AdamWWithClippingFollowsLibTorchOnShards) {
  const Trainee expected = reference_trainee(unsharded(mlp));
  const Trainee actual = sharded_trainee(sharded(mlp));
  torch::optim::AdamW stock(shardine::local_tensors(expected.parameters),
                            torch::optim::AdamWOptions(0.01).eps(1e-3));
  optim::AdamW ours(actual.parameters, {.lr = 0.01, .eps = 1e-3, .max_grad_norm = 0.05});
  for (int step = 0; step < 4; ++step) {
    expected.loss(step).backward();
    const double norm =
        nn::utils::clip_grad_norm_(shardine::local_tensors(expected.parameters), 0.05);
    stock.step();
    stock.zero_grad();
    ours.step([&] {
      Tensor loss = actual.loss(step);
      loss.backward();
      return loss;
    });
    ours.zero_grad();
    EXPECT_NEAR(ours.grad_norm().value_or(0), norm, 1e-6);
  }
  EXPECT_EQ(ours.implementation(), "fused");
  expect_same_weights(actual, expected);
}

template <typename Optimizer>
class EveryOptimizer : public testing::Test {
 protected:
  static void step(Optimizer& optimizer, const shardine::Shard& shard, int seed) {
    const Tensor gradient =
        at::randn(shard.shape(), at::make_generator<at::CPUGeneratorImpl>(seed));
    shard.local().mutable_grad() =
        gradient.narrow(0, shard.first_row(), shard.local().size(0)).clone();
    optimizer.step();
  }
  static Tensor start() { return at::randn({23, 19}, at::make_generator<at::CPUGeneratorImpl>(0)); }
};

using Optimizers = testing::Types<optim::SGD, optim::Adam, optim::AdamW, optim::NAdam, optim::RAdam,
                                  optim::Adamax, optim::Adagrad, optim::Adadelta, optim::RMSprop,
                                  optim::Rprop, optim::ASGD, optim::Lion, optim::Muon>;
TYPED_TEST_SUITE(EveryOptimizer, Optimizers);

TYPED_TEST(EveryOptimizer, EndsOnTheSameBitsHoweverTheTensorIsSharded) {
  const shardine::Shard plain(this->start());
  const shardine::Shard shard(this->start().chunk(world().size())[world().rank()].clone(),
                              plain.shape(), world());
  TypeParam unsharded({plain}, {.max_grad_norm = 1});
  TypeParam sharded({shard}, {.max_grad_norm = 1});
  for (int seed = 1; seed < 8; ++seed) {
    this->step(unsharded, plain, seed);
    this->step(sharded, shard, seed);
  }
  EXPECT_FALSE(plain.local().equal(this->start()));
  EXPECT_TRUE(shard.whole().equal(plain.local()));
}

TYPED_TEST(EveryOptimizer, ResumesFromItsStateDict) {
  const shardine::Shard first(this->start());
  TypeParam original({first}, {.lr = 0.05, .maximize = true});
  this->step(original, first, 1);
  const shardine::Shard second(first.local().clone());
  TypeParam resumed({second});
  resumed.load_state_dict(original.state_dict());
  resumed.move_state_to_host();
  this->step(original, first, 2);
  this->step(resumed, second, 2);
  EXPECT_TRUE(second.local().equal(first.local()));
}

TEST(Optimizer, StepsInBackwardOnTheBitsOfTheUsualStep) {
  std::vector<Tensor> results;
  for (const bool in_backward : {true, false}) {
    const Trainee trainee = sharded_trainee(sharded(mlp));
    optim::AdamW optimizer(trainee.parameters,
                           {.state_dtype = at::kBFloat16, .step_in_backward = in_backward});
    for (int step = 0; step < 3; ++step) {
      trainee.loss(step).backward();
      EXPECT_EQ(trainee.parameters[0].local().grad().defined(), !in_backward);
      optimizer.step();
      optimizer.zero_grad();
    }
    results.push_back(trainee.parameters[0].whole());
    if (in_backward) {
      EXPECT_TRUE(throws_with([&] { shardine::clip_grad_norm_(trainee.parameters, 1); },
                              {"step_in_backward cannot go with clipping"}));
    }
  }
  EXPECT_TRUE(results[0].equal(results[1]));
}

TEST(Optimizer, RefusesAStateDictThatDoesNotFitAndChangesNothing) {
  const std::vector<Tensor> weights{at::ones(3), at::ones(4)};
  optim::Adam optimizer(weights, {.lr = 0.5});
  for (const Tensor& weight : weights) {
    weight.mutable_grad() = at::ones_like(weight);
  }
  optimizer.step();
  optim::StateDict dict = optimizer.state_dict();
  dict.param_groups[0].options["lr"] = {0.25};
  dict.state[0]["step"] = at::full({}, 9.0);
  dict.state[1]["exp_avg"] = at::ones(5);
  EXPECT_TRUE(throws_with([&] { optimizer.load_state_dict(dict); },
                          {"parameter 1", "'exp_avg' of shape [5]"}));
  EXPECT_TRUE(throws_with([&] { optimizer.load_state_dict(optim::RMSprop(weights).state_dict()); },
                          {"'betas'"}));
  EXPECT_EQ(optimizer.lr(0), 0.5);
  EXPECT_EQ(optimizer.state_dict().state[0].at("step").item<int>(), 1);
}

TEST(Optimizer, GivesEachGroupItsOwnOptions) {
  const std::array weights{at::ones(2), at::ones(2)};
  optim::SGD optimizer({weights[0]}, {.lr = 0.5});
  optimizer.add_param_group({weights[1]}, {.lr = 0.1, .foreach = true});
  optimizer.options(1).lr = 0.25;
  for (const Tensor& weight : weights) {
    weight.mutable_grad() = at::ones(2);
  }
  optimizer.step();
  EXPECT_TRUE(at::cat({weights[0], weights[1]}).equal(at::tensor({0.5F, 0.5F, 0.75F, 0.75F})));
  EXPECT_EQ(optimizer.implementation(), "foreach");
  EXPECT_TRUE(throws_with([&] { optimizer.add_param_group({weights[0]}, {}); },
                          {"another parameter group"}));
}

TEST(Optimizer, RefusesBadHyperparameters) {
  EXPECT_THROW(optim::Adam({at::ones(1)}, {.betas = {0.9, 1.0}}), std::invalid_argument);
  EXPECT_THROW(optim::SGD({at::ones(1)}, {.lr = NAN}), std::invalid_argument);
  EXPECT_THROW(optim::SGD({at::ones(1)}, {.nesterov = true}), std::invalid_argument);
  EXPECT_THROW(optim::SGD(std::vector<Tensor>()), std::invalid_argument);
}

TEST(Optimizer, KeepsSmallUpdatesOfABfloat16WeightInItsMaster) {
  for (const bool has_master : {true, false}) {
    const Tensor weight = at::ones({3}, at::kBFloat16);
    weight.mutable_grad() = at::ones_like(weight);
    optim::SGD optimizer({weight}, {.lr = 1e-4, .master_weights = has_master});
    for (int step = 0; step < 1000; ++step) {
      optimizer.step();
    }
    EXPECT_NEAR(weight[0].item<double>(), has_master ? 0.9 : 1.0, 0.003);
  }
}

}  // namespace
