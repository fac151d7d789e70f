// Strategies, precision and offload, on the CPU and on the accelerator.

#include "accelerator/accelerator.h"
#include "reference.h"

#include <torch/csrc/jit/api/module.h>

namespace {

using at::Tensor;
using shardine::CPUOffloadPolicy;
using shardine::MixedPrecisionPolicy;
using shardine::ShardOptions;
using shardine::Strategy;

constexpr std::array kStrategies{Strategy::kDdp, Strategy::kZero1, Strategy::kZero2,
                                 Strategy::kFull};

class OnDevice : public testing::TestWithParam<bool> {
 protected:
  static at::Device device() { return GetParam() ? accelerator() : at::kCPU; }
  static shardine::Sharded<Net> sharded_there(const Build& build, ShardOptions options = {}) {
    options.device = device();
    return sharded(build, options);
  }
  static Tensor loss_of(const shardine::Sharded<Net>& model, int step) {
    return model(batch_of(step, world().rank()).to(device()), world().rank())
        .to(at::kFloat)
        .square()
        .mean();
  }
  void TearDown() override { EXPECT_STREQ(simulated_take_races(), ""); }
};

INSTANTIATE_TEST_SUITE_P(, OnDevice, testing::Bool(),
                         [](const auto& test) { return test.param ? "Accelerator" : "Cpu"; });

TEST_P(OnDevice, AllStrategiesEndOnTheSameBits) {
  const auto trained = [](const ShardOptions& options) {
    const auto model = sharded_there(mlp, options);
    shardine::optim::AdamW optimizer(model.parameters(), {.lr = 0.01, .max_grad_norm = 0.05});
    for (int step = 0; step < 3; ++step) {
      loss_of(model, step).backward();
      optimizer.step();
      optimizer.zero_grad();
    }
    EXPECT_EQ(optimizer.implementation(), "fused");
    std::vector<Tensor> weights;
    for (const shardine::Shard& shard : model.parameters()) {
      weights.push_back(shard.whole().cpu().flatten());
    }
    return at::cat(weights);
  };
  const int ranks = world().size();
  const int half = ranks % 2 == 0 ? 2 : 1;
  const auto is_same = [expected = trained({})](const Tensor& weights) {
    return is_close(weights, expected, sums_in_order(device()) ? 0 : 1e-5);
  };
  for (const Strategy strategy : kStrategies) {
    SCOPED_TRACE(name_of(strategy));
    EXPECT_TRUE(is_same(trained({.strategy = strategy})));
    EXPECT_TRUE(is_same(trained({.strategy = strategy, .mesh = {{ranks / half, half}}})));
    EXPECT_TRUE(is_same(trained({.strategy = strategy, .offload_policy = CPUOffloadPolicy()})));
  }
  EXPECT_TRUE(is_same(trained({.reshard_after_forward = half})));
}

TEST_P(OnDevice, TheGridOfOffloadPrecisionAndScalerFollowsTheUnshardedModel) {
  // With a scaler, the last rank's loss overflows in the second of five steps.
  const auto loop = [](const Trainee& trainee, bool is_scaled, bool overflows_here) {
    shardine::optim::SGD optimizer(trainee.parameters,
                                   {.lr = 0.5, .momentum = 0.9, .max_grad_norm = 0.05});
    shardine::GradScaler scaler({.init_scale = 256, .growth_interval = 2, .enabled = is_scaled});
    std::vector<double> scales;
    for (int step = 0; step < 5; ++step) {
      optimizer.zero_grad();
      for (int part = 0; part < 3; ++part) {
        trainee.set_sync(part != 1);
        const bool overflows = is_scaled && overflows_here && step == 1 && part == 1;
        scaler.scale(trainee.loss((3 * step) + part) * (overflows ? INFINITY : 1)).backward();
      }
      scaler.step(optimizer);
      scaler.update();
      scales.push_back(scaler.get_scale());
    }
    EXPECT_EQ(scales, is_scaled ? std::vector<double>({256, 128, 128, 256, 256})
                                : std::vector<double>(5, 1));
  };
  for (const unsigned cell : {0U, 1U, 2U, 3U, 4U, 5U, 6U, 7U}) {
    SCOPED_TRACE(cell);
    const bool is_mixed = (cell & 1U) != 0;
    const bool is_scaled = (cell & 2U) != 0;
    const Trainee expected = reference_trainee(unsharded(mlp));
    loop(expected, is_scaled, true);
    const auto model = sharded_there(
        mlp, {.mp_policy = {.param_dtype = is_mixed ? at::kHalf : at::kFloat},
              .offload_policy = cell >= 4 ? std::optional(CPUOffloadPolicy()) : std::nullopt});
    Trainee actual = sharded_trainee(model);
    actual.loss = [&](int step) { return loss_of(model, step); };
    loop(actual, is_scaled, world().rank() == world().size() - 1);
    for (size_t i = 0; i < expected.parameters.size(); ++i) {
      EXPECT_EQ(actual.parameters[i].local().is_cpu(), cell >= 4 || device().is_cpu());
      EXPECT_TRUE(is_close(actual.parameters[i].whole().cpu(), expected.parameters[i].local(),
                           is_mixed ? 3e-4 : 1e-6));
    }
  }
}

TEST_P(OnDevice, AModelMovesToTheHostAndBack) {
  const auto model = sharded_there(mlp, {.strategy = Strategy::kZero2});
  loss_of(model, 0).backward();
  const Tensor expected = loss_of(model, 0).detach().cpu();
  model.to(at::Device(at::kCPU));
  EXPECT_EQ(simulated_counts().bytes_in_use, 0);
  EXPECT_TRUE(is_close(sharded_trainee(model).loss(0), expected));
  model.to(device());
  EXPECT_TRUE(is_close(loss_of(model, 0).cpu(), expected));
}

struct Probe : nn::Module {
  Tensor weight = register_parameter("weight", torch::ones({5}));
  std::vector<at::ScalarType> seen;

  std::tuple<Tensor, Tensor> forward(Tensor& x, const std::optional<std::vector<Tensor>>& more,
                                     const std::string& /*label*/) {
    const std::vector<Tensor> list = more.value_or(std::vector<Tensor>());
    seen = {weight.scalar_type(), x.scalar_type(), list.at(0).scalar_type(),
            list.at(1).scalar_type()};
    return {x * weight, x.argmax()};
  }
};

TEST(Precision, EachUnitCastsItsWeightsInputsAndOutputs) {
  const auto own = shardine::unit(Probe(), MixedPrecisionPolicy{.param_dtype = at::kHalf,
                                                                .output_dtype = at::kDouble,
                                                                .cast_forward_inputs = false});
  const auto inherits = shardine::unit(Probe());
  const auto model = sharded(
      [&](Net& net) {
        return [first = net.add("own", own), second = net.add("inherits", inherits)](
                   const Tensor& x, int /*rank*/) {
          const std::optional<std::vector<Tensor>> more({torch::ones({1}), torch::arange(2)});
          Tensor input = x;
          auto [values, index] = first(input, more, "first");
          EXPECT_EQ(index.scalar_type(), at::kLong);
          Tensor result = std::get<0>(second(values, more, "second"));
          EXPECT_EQ(values.scalar_type(), at::kDouble);  // the caller's tensor is left alone
          return result;
        };
      },
      {.mp_policy = {.param_dtype = at::kBFloat16}});
  model(batch_of(0, 0), 0).sum().backward();
  EXPECT_EQ(own.module().seen, std::vector({at::kHalf, at::kBFloat16, at::kFloat, at::kLong}));
  EXPECT_EQ(inherits.module().seen,
            std::vector({at::kBFloat16, at::kBFloat16, at::kBFloat16, at::kLong}));
  EXPECT_EQ(model.parameters()[0].local().grad().scalar_type(), at::kFloat);
}

TEST(Precision, AScriptModuleTakesAndReturnsCastValues) {
  torch::jit::Module module("Scaled");
  module.register_parameter("weight", torch::ones({5}).requires_grad_(), /*is_buffer=*/false);
  module.define("def forward(self, x):\n  return x * self.weight, [x]\n");
  const auto model = shardine::shard(
      module, world(), {.mp_policy = {.param_dtype = at::kBFloat16, .output_dtype = at::kDouble}});
  const auto result = model(std::vector<c10::IValue>{torch::full({5}, 1.001)}).toTuple();
  EXPECT_TRUE(is_close(result->elements()[0].toTensor(), torch::ones({5}, at::kDouble), 0));
  EXPECT_TRUE(
      is_close(result->elements()[1].toTensorVector()[0], torch::ones({5}, at::kDouble), 0));
}

TEST(Precision, AutocastFollowsTheUnshardedModelAndEnds) {
  const auto in_bf16 = [](Net& net) {
    return [forward = mlp(net)](const Tensor& x, int rank) {
      const shardine::Autocast autocast(at::kCPU, at::kBFloat16);
      const Tensor output = forward(x, rank);
      EXPECT_EQ(output.scalar_type(), at::kBFloat16);
      return output.to(at::kFloat);
    };
  };
  expect_reference(in_bf16, plain_loop, 1e-3);
  EXPECT_EQ(torch::ones({2, 2}).mm(torch::ones({2, 2})).scalar_type(), at::kFloat);
  EXPECT_TRUE(
      throws_with([] { const shardine::Autocast autocast(at::kCPU, at::kInt); }, {"bf16 or fp16"}));
}

TEST(Options, BadOrDifferentOnesThrowOnEveryRankAndChangeNothing) {
  const auto net = unsharded(mlp);
  const auto refuses = [&](const ShardOptions& options, std::string_view text) {
    return throws_with([&] { std::ignore = shardine::shard(net, world(), options); }, {text});
  };
  const bool is_last = world().rank() == world().size() - 1;
  EXPECT_TRUE(throws_with([] { std::ignore = shardine::strategy_named("zero9"); },
                          {"unknown strategy 'zero9'"}));
  EXPECT_TRUE(refuses({.mesh = {{2, 7}}}, "2 replicas x 7 shards does not match"));
  EXPECT_TRUE(refuses({.reshard_after_forward = is_last ? 5 : 1}, "must divide"));
  EXPECT_TRUE(refuses({.device = at::Device(at::kXPU)}, "cannot compute on 'xpu'"));
  if (world().size() > 1) {
    EXPECT_TRUE(
        refuses({.strategy = is_last ? Strategy::kZero1 : Strategy::kFull}, "has strategy=zero1"));
  }
  EXPECT_TRUE(
      is_close(net->forward(batch_of(0, 0), 0), unsharded(mlp)->forward(batch_of(0, 0), 0), 0));
  net->to(accelerator());
  EXPECT_TRUE(refuses({}, "but the model is to compute on cpu"));
}

}  // namespace
