#include "world.h"

#include <shardine/shardine.h>

#include <torch/nn/modules/linear.h>

#include <sstream>

namespace {

TEST(Summary, CountsThePassesAndBytesOfAStep) {
  const auto model = shardine::shard(torch::nn::Linear(1000, 1200), world());
  shardine::optim::SGD optimizer(model.parameters());
  const shardine::Summary before = shardine::summary();
  model(torch::ones({1000})).sum().backward();
  optimizer.step();
  const shardine::Summary spent = shardine::summary() - before;

  EXPECT_EQ(std::tuple(spent.forwards, spent.backwards, spent.steps), std::tuple(1, 1, 1));
  // The others' rows of the gradient leave, and unless the weights are shared, as much of those.
  const double others = 1001.0 * 1200 * 4 * (world().size() - 1) / world().size();
  const double expected = others * (world().transport() == "shared memory" ? 1 : 2);
  EXPECT_NEAR(static_cast<double>(spent.bytes_sent), expected, expected / 100);
  EXPECT_NEAR(static_cast<double>(spent.bytes_received), expected, expected / 100);
  EXPECT_GT(spent.host_bytes, model.parameters()[0].local().nbytes());

  std::ostringstream table;
  table << spent;
  EXPECT_NE(table.str().find("reduce"), std::string::npos) << table.str();
}

}  // namespace
