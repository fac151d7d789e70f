// One rank fails where Shardine does not see it, and threads that use one group.

#include "reference.h"

#include <future>

namespace {

class Passes : public testing::Test {
 protected:
  void SetUp() override {
    if (world().size() == 1) {
      GTEST_SKIP() << "one rank cannot fall behind";
    }
  }
};

TEST_F(Passes, RanksThatAreAStepApartThrowUntilTheStepIsRepeated) {
  const auto model = sharded(mlp);
  const Trainee actual = sharded_trainee(model);
  shardine::optim::SGD optimizer(model.parameters(), {.lr = 0.1, .momentum = 0.9});
  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    actual.loss(step).backward();
    if (world().rank() != 1) {
      optimizer.step();
    }
    EXPECT_TRUE(throws_with([&] { actual.loss(0); }, {"step apart: rank 1 did not complete"}));
    world().barrier();
    if (world().rank() == 1) {
      optimizer.step();
    }
  }
  const Trainee expected = reference_trainee(unsharded(mlp));
  plain_loop(expected);
  expect_same_weights(actual, expected);
}

TEST_F(Passes, ARankThatFailsBeforeTheSumOfTheLossesLosesNoMoreBatchesThanTheOthers) {
  const Trainee trainee = sharded_trainee(sharded(mlp));
  std::vector<int> trained;
  for (int step = 0; step < 4; ++step) {
    try {
      const at::Tensor loss = trainee.loss(step);
      if (step == 1 && world().rank() == 1) {
        continue;
      }
      std::ignore = world().sum(loss.detach());
      loss.backward();
      trained.push_back(step);
    } catch (const shardine::Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }
  EXPECT_EQ(trained, (std::vector{0, 3}));
}

TEST_F(Passes, AThreadThatUsesTheGroupDuringAForwardIsRefused) {
  const Trainee trainee = sharded_trainee(sharded([](Net& net) {
    return [layer = net.add_unit("layer", nn::Linear(5, 5))](const at::Tensor& x, int) {
      auto barrier = std::async(std::launch::async, [] { world().barrier(); });
      EXPECT_TRUE(throws_with([&] { barrier.get(); }, {"two threads", "a barrier"}));
      return layer(x);
    };
  }));
  trainee.loss(0).backward();
}

}  // namespace
