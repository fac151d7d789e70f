// Errors that only C++ can reach. Each test provokes one, and then does what its message says.

#include "folder.h"
#include "reference.h"

namespace remedies_test {
namespace {

namespace optim = shardine::optim;
using at::Tensor;
using Remedies = InFolder;

TEST_F(Remedies, TestForAGradientBeforeReadingIt) {
  const auto model = sharded(mlp);
  const Trainee expected = reference_trainee(unsharded(mlp));
  const shardine::Shard shard = model.parameters()[0];
  EXPECT_TRUE(throws_with([&] { return shard.grad(); }, {"has no gradient", "grad().defined()"}));
  EXPECT_FALSE(shard.local().grad().defined());
  expected.loss(0).backward();
  sharded_trainee(model).loss(0).backward();
  ASSERT_TRUE(shard.local().grad().defined());
  EXPECT_TRUE(is_close(shard.grad().whole(), expected.parameters[0].local().grad()));
}

TEST_F(Remedies, CallTheUnitItself) {
  const auto build = [](bool calls_unit) -> Build {
    return [=](Net& net) -> Net::Forward {
      const auto unit = net.add_unit("unit", nn::Linear(5, 5));
      return [=](const Tensor& x, int) { return calls_unit ? unit(x) : unit.module().forward(x); };
    };
  };
  EXPECT_TRUE(throws_with([&] { sharded(build(false))(batch_of(0, 0), 0); },
                          {"was read while it is sharded", "Call the unit itself"}));
  expect_reference(build(true));
}

/// Keeps a second result as a member, and may return it too.
struct Penalized : nn::Module {
  std::vector<Tensor> forward(const Tensor& x, bool returns_penalty) {
    std::vector<Tensor> results{x.matmul(weight)};
    penalty = weight.square().mean();
    if (returns_penalty) {
      results.push_back(penalty);
    }
    return results;
  }

  Tensor weight = register_parameter("weight", at::randn({5, 5}) / 5);
  Tensor penalty;
};

TEST_F(Remedies, ReturnEveryTensorThatTheLossDependsOn) {
  const auto build = [](bool returns_penalty) -> Build {
    return [=](Net& net) -> Net::Forward {
      const auto unit = net.add_unit("unit", std::make_shared<Penalized>());
      return [=](const Tensor& x, int) {
        const std::vector<Tensor> results = unit(x, returns_penalty);
        return results[0] + (returns_penalty ? results[1] : unit.module().penalty);
      };
    };
  };
  EXPECT_TRUE(throws_with([&] { sharded_trainee(sharded(build(false))).loss(0).backward(); },
                          {"was read while it is sharded", "every tensor that the loss"}));
  expect_reference(build(true));
}

TEST_F(Remedies, ClipAndOptimizeTheShardedModelsParameters) {
  const auto model = sharded(mlp);
  const Trainee actual = sharded_trainee(model);
  actual.loss(0).backward();
  EXPECT_TRUE(throws_with([&] { shardine::clip_grad_norm_(model.module().parameters(), 0.01); },
                          {"was read from the module", "the sharded model's parameters()"}));
  EXPECT_TRUE(throws_with([&] { return optim::SGD(model.module().parameters()); },
                          {"is a weight of a sharded module", "the sharded model's parameters()"}));
  shardine::clip_grad_norm_(model.parameters(), 0.01);
  optim::SGD(model.parameters(), {.lr = 1}).step();

  const auto plain = unsharded(mlp);
  const Trainee expected = reference_trainee(plain);
  expected.loss(0).backward();
  EXPECT_GT(nn::utils::clip_grad_norm_(plain->parameters(), 0.01), 0.01);
  torch::optim::SGD(plain->parameters(), 1).step();
  expect_same_weights(actual, expected);
}

TEST_F(Remedies, SaveAndLoadTheModelItselfAndVariablesOfTheSavedType) {
  const auto saved = sharded(mlp);
  plain_loop(sharded_trainee(saved));
  const auto save = [&](const shardine::Stateful& model) {
    shardine::save(folder, {{"model", model}, {"step", 1000}}, {.group = world()});
  };
  const auto load = [&](const std::string& name, const shardine::Stateful& stateful) {
    shardine::load(folder, {{name, stateful}}, {.group = world()});
  };
  const std::string_view of_module = "is the module of a sharded model. Pass the model itself";
  EXPECT_TRUE(throws_with([&] { save(saved.module()); }, {of_module}));
  save(saved);
  const auto model = sharded(mlp);
  EXPECT_TRUE(throws_with([&] { load("model", model.module()); }, {of_module}));
  load("model", model);
  EXPECT_TRUE(model(batch_of(0, 0), 0).equal(saved(batch_of(0, 0), 0)));

  int8_t narrow = 0;
  std::string text;
  int step = 0;
  EXPECT_TRUE(throws_with([&] { load("step", 0); }, {"constant here. Pass a variable"}));
  EXPECT_TRUE(throws_with([&] { load("step", narrow); }, {"cannot hold 1000"}));
  EXPECT_TRUE(throws_with([&] { load("step", text); }, {"cannot hold"}));
  load("step", step);
  EXPECT_EQ(step, 1000);
}

TEST_F(Remedies, SaveOnEveryRankOrOnOneOrPassAGroup) {
  if (world().size() < 3) {
    GTEST_SKIP() << "two ranks must save while a third does not";
  }
  const int rank = world().rank();
  const auto step_in = [](const std::filesystem::path& path) {
    world().barrier();
    int step = 0;
    shardine::load(path, {{"step", step}}, {.group = shardine::Group()});
    return step;
  };
  const auto save = [&](int step) { shardine::save(folder / "run", {{"step", step}}); };
  if (rank < 2) {
    EXPECT_TRUE(throws_with([&] { save(1); }, {"not all at once", "on every rank or on one"}));
  }
  world().barrier();
  save(2);
  EXPECT_EQ(step_in(folder / "run"), 2);
  world().barrier();
  if (rank == 0) {
    save(3);
  }
  EXPECT_EQ(step_in(folder / "run"), 3);
  if (rank < 2) {
    shardine::save(folder / std::to_string(rank), {{"step", 4 + rank}},
                   {.group = shardine::Group()});
  }
  EXPECT_EQ(step_in(folder / "0"), 4);
  EXPECT_EQ(step_in(folder / "1"), 5);
}

}  // namespace
}  // namespace remedies_test
