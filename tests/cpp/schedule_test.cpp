#include "world.h"

#include <shardine/optim/schedule.h>

#include <ATen/ops/ones.h>

namespace {

namespace optim = shardine::optim;

void expect_curve(const optim::Curve& curve, const std::vector<double>& expected) {
  for (int64_t step = 0; step < std::ssize(expected); ++step) {
    EXPECT_NEAR(curve(step), expected[step], 1e-6) << "step " << step;
  }
}

// The expected values are those of torch.optim.lr_scheduler, for a learning rate of 1.
TEST(Schedule, FollowsTorchsCurves) {
  expect_curve(optim::linear(4, 0.2, 1), {0.2, 0.4, 0.6, 0.8, 1, 1});
  expect_curve(optim::cosine(4, 0.1), {1, 0.868198, 0.55, 0.231802, 0.1});
  expect_curve(optim::step_decay(2, 0.5), {1, 1, 0.5, 0.5, 0.25});
  expect_curve(optim::one_cycle(10), {0.04, 0.52, 1, 0.950485, 0.811746, 0.611262, 0.388742,
                                      0.188258, 0.049519, 0.000004});
}

TEST(Schedule, ComposesInSequenceAndAsAProduct) {
  expect_curve(optim::warmup(2).then(2, optim::linear(2, 1, 0)), {0.5, 1, 1, 0.5, 0, 0});
  expect_curve(optim::warmup(4) * optim::step_decay(2, 0.5), {0.25, 0.5, 0.375, 0.5, 0.25});
}

TEST(Schedule, ReducesOnAPlateauAsTorchDoesAndResumes) {
  const optim::Plateau plateau{.factor = 0.5, .patience = 1, .cooldown = 1, .floor = 0.2};
  const std::vector<double> metrics{5, 4, 4, 4, 4, 4, 4, 3, 3, 3, 3};
  const std::vector<double> rates{1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.2, 0.2};
  std::optional<optim::Schedule::StateDict> saved;
  for (size_t i = 0; i < metrics.size(); ++i) {
    optim::SGD optimizer({at::ones(1)}, {.lr = saved ? 99.0 : 1.0});
    optim::Schedule schedule(optimizer, optim::step_decay(1, 2), plateau);
    if (saved) {
      schedule.load_state_dict(*saved);
    }
    schedule.step();
    schedule.report(metrics[i]);
    EXPECT_DOUBLE_EQ(optimizer.lr(0), rates[i] * std::exp2(i + 1)) << "report " << i;
    saved = schedule.state_dict();
  }
}

TEST(Schedule, RefusesBadArguments) {
  EXPECT_THROW(optim::cosine(0), std::invalid_argument);
  EXPECT_THROW(optim::one_cycle(10, {.pct_start = 2}), std::invalid_argument);
  optim::SGD optimizer({at::ones(1)});
  EXPECT_TRUE(throws_with([&] { optim::Schedule(optimizer, {}).report(1); }, {"no plateau"}));
}

TEST(Schedule, APlateauOnShardsSeesTheMeanOverTheRanks) {
  optim::SGD optimizer({shardine::Shard(at::ones(1), {world().size()}, world())}, {.lr = 1});
  optim::Schedule schedule(optimizer, {}, optim::Plateau{.factor = 0.5, .patience = 0});
  schedule.report(5);
  // Rank 0 improves, and with any other the mean does not.
  schedule.report(world().rank() == 0 ? 4 : 9);
  EXPECT_EQ(optimizer.lr(0), world().size() == 1 ? 1 : 0.5);
}

}  // namespace
