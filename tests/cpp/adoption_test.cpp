// Programs that were written before Shardine.

#include "reference.h"

#include <torch/data.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adam.h>
#include <torch/script.h>
#include <torch/serialize.h>

#include <sstream>

namespace {

using at::Tensor;

/// `run(module or sharded model, batch)` gives an output.
template <typename Module>
void expect_same_gradients(const Module& plain, const auto& model, const auto& run) {
  run(model, batch_of(0, world().rank())).square().mean().backward();
  Module reference = plain;
  for (int rank = 0; rank < world().size(); ++rank) {
    const auto forward = [&](const auto&... arguments) {
      if constexpr (requires { reference.ptr(); }) {
        return reference->forward(arguments...);
      } else {
        return reference.forward(arguments...);
      }
    };
    (run(forward, batch_of(0, rank)).square().mean() / world().size()).backward();
  }
  std::vector<Tensor> expected;
  if constexpr (requires { reference.ptr(); }) {
    expected = reference->parameters();
  } else {
    for (const Tensor& parameter : reference.parameters()) {
      expected.push_back(parameter);
    }
  }
  ASSERT_EQ(model.parameters().size(), expected.size());
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_TRUE(is_close(model.parameters()[i].grad().whole(), expected[i].grad()));
  }
}

void expect_adopted(const auto& make, const auto& run) {
  torch::manual_seed(0);
  const auto plain = make();
  torch::manual_seed(0);
  expect_same_gradients(plain, shardine::shard(make(), world()), run);
}

TEST(Adoption, ShardsASequentialWithNestedUnitsAndDefaultArguments) {
  expect_adopted(
      [] {
        const auto layer = nn::TransformerEncoderLayerOptions(8, 2).dim_feedforward(7).dropout(0);
        return nn::Sequential(shardine::unit(nn::Sequential(shardine::unit(nn::Linear(5, 8)),
                                                            nn::Tanh(), nn::Linear(8, 8))),
                              shardine::unit(nn::TransformerEncoderLayer(layer)), nn::Linear(8, 2));
      },
      [](const auto& model, const Tensor& x) { return model(x.unsqueeze(1)); });
}

TEST(Adoption, ShardsTheBuiltInTransformer) {
  expect_adopted(
      [] {
        return nn::Transformer(nn::TransformerOptions(5, 1, 2, 1).dim_feedforward(7).dropout(0));
      },
      [](const auto& model, const Tensor& x) {
        return model(x.unsqueeze(1), x.flip(0).unsqueeze(1)) * x;
      });
}

TEST(Adoption, ShardsAnLstmInAModuleList) {
  expect_reference([](Net& net) {
    auto list = net.add(
        "list", nn::ModuleList(shardine::unit(nn::LSTM(nn::LSTMOptions(5, 7).num_layers(2))),
                               shardine::unit(nn::Linear(7, 5))));
    return [=](const Tensor& x, int) mutable {
      const auto [out, state] = list[0]->as<shardine::Unit<nn::LSTM>>()->call(x.unsqueeze(1));
      return list[1]->as<shardine::Unit<nn::Linear>>()->forward(out + std::get<1>(state).sum(0));
    };
  });
}

TEST(Adoption, ShardsATorchScriptModule) {
  expect_adopted(
      [] {
        torch::jit::Module module("Scripted");
        module.register_parameter("weight", at::randn({7, 5}).requires_grad_(),
                                  /*is_buffer=*/false);
        module.define(
            "def forward(self, x):\n  y = torch.tanh(x.mm(self.weight.t()))\n  return y, "
            "y.mm(self.weight)\n");
        std::stringstream file;
        module.save(file);
        return torch::jit::load(file);
      },
      [](const auto& model, const Tensor& x) {
        return model(std::vector<c10::IValue>{x}).toTuple()->elements()[1].toTensor();
      });
}

TEST(Adoption, AScriptMayReturnAWeightInATuple) {
  expect_adopted(
      [] {
        torch::jit::Module module("Scripted");
        module.register_parameter("weight", at::randn({7, 5}).requires_grad_(),
                                  /*is_buffer=*/false);
        module.define("def forward(self, x):\n  return x.mm(self.weight.t()), self.weight\n");
        return module;
      },
      [](const auto& model, const Tensor& x) {
        const auto outputs = model(std::vector<c10::IValue>{x}).toTuple();
        return outputs->elements()[0].toTensor().mm(outputs->elements()[1].toTensor());
      });
}

TEST(Adoption, RefusesAParameterThatWasRegisteredAfterSharding) {
  const auto model = sharded(mlp);
  model(batch_of(0, 0), 0);
  model.module().add("probe", nn::Linear(5, 2));
  EXPECT_TRUE(throws_with([&] { model(batch_of(0, 0), 0); }, {"'probe.weight'", "after sharding"}));
  EXPECT_TRUE(throws_with([&] { return model.state_dict(); }, {"'probe.weight'"}));
  model.module().unregister_module("probe");
  plain_loop(sharded_trainee(model));
}

TEST(Adoption, PassesTrainAndEvalThroughAUnit) {
  const nn::Sequential net(shardine::unit(nn::Dropout(0.5)), nn::Linear(5, 5));
  const auto model = shardine::shard(net, world());
  EXPECT_FALSE(model(at::ones({9, 5})).equal(model(at::ones({9, 5}))));
  model.module().eval();
  EXPECT_TRUE(model(at::ones({9, 5})).equal(model(at::ones({9, 5}))));
}

TEST(Adoption, TrainsFromALoaderWithAStockOptimizer) {
  const int ranks = world().size();
  const Tensor data = at::linspace(-1, 1, int64_t{60} * ranks).view({-1, 5}).sin();
  const auto train = [&](auto forward, const std::vector<Tensor>& parameters, const Tensor& rows,
                         size_t batch) {
    torch::optim::Adam optimizer(parameters, 0.01);
    const auto loader = torch::data::make_data_loader<torch::data::samplers::SequentialSampler>(
        torch::data::datasets::TensorDataset(rows).map(
            torch::data::transforms::Stack<torch::data::TensorExample>()),
        torch::data::DataLoaderOptions(batch).workers(2));
    for (const auto& example : *loader) {
      optimizer.zero_grad();
      forward(example.data).square().mean().backward();
      optimizer.step();
    }
  };
  const auto net = unsharded(mlp);
  train([&](const Tensor& x) { return net->forward(x, 0); }, net->parameters(), data,
        size_t{4} * ranks);
  const auto model = sharded(mlp);
  train([&](const Tensor& x) { return model(x, 0); }, shardine::local_tensors(model.parameters()),
        data.slice(0, world().rank(), std::nullopt, ranks), 4);
  expect_same_weights(sharded_trainee(model), reference_trainee(net));
}

TEST(Adoption, LoadsBeforeOrAfterShardingAndSaves) {
  torch::manual_seed(99);
  const auto saved = Net::make(mlp);
  std::stringstream file;
  torch::save(saved, file);
  const auto load_into = [&](std::shared_ptr<Net> net, const std::stringstream& from) {
    std::istringstream stream(from.str());
    torch::load(net, stream);
    return net;
  };

  const auto before = shardine::shard(load_into(unsharded(mlp), file), world());
  expect_same_weights(sharded_trainee(before), reference_trainee(saved), 0);

  const auto net = unsharded(mlp);
  const auto after = shardine::shard(net, world());
  after.unshard();
  load_into(net, file);
  after.reshard();
  plain_loop(reference_trainee(saved));
  plain_loop(sharded_trainee(after));
  expect_same_weights(sharded_trainee(after), reference_trainee(saved));

  std::stringstream trained;
  after.unshard();
  torch::save(net, trained);
  after.reshard();
  EXPECT_TRUE(
      load_into(unsharded(mlp), trained)->parameters()[0].equal(after.parameters()[0].whole()));
}

template <typename List>
concept FitsRankLocalClipping = requires(List list) { nn::utils::clip_grad_norm_(list, 1.0); };
static_assert(FitsRankLocalClipping<std::vector<Tensor>> &&
              !FitsRankLocalClipping<std::vector<shardine::Shard>>);
static_assert(!std::is_constructible_v<torch::optim::SGD, std::vector<shardine::Shard>, double>);

TEST(Adoption, RefusesWhatWouldTrainTheModulesOwnWeights) {
  const auto net = unsharded(mlp);
  torch::optim::SGD stock(net->parameters(), 0.1);
  shardine::optim::SGD ours(net->parameters());
  const auto model = shardine::shard(net, world());
  sharded_trainee(model).loss(0).backward();
  EXPECT_TRUE(throws_with([&] { stock.step(); }, {"sharded"}));
  EXPECT_TRUE(throws_with([&] { ours.step(); }, {"the sharded model's parameters()"}));
  EXPECT_TRUE(throws_with([&] { nn::utils::clip_grad_norm_(net->parameters(), 1); },
                          {"the sharded model's parameters()"}));
  EXPECT_TRUE(throws_with([&] { return shardine::optim::SGD(net->parameters()); },
                          {"the sharded model's parameters()"}));
  EXPECT_TRUE(throws_with([&] { net->forward(batch_of(0, 0), 0); }, {"'head.", "sharded"}));
  EXPECT_TRUE(throws_with([&] { return shardine::shard(net, world()); }, {"sharded already"}));
}

TEST(Adoption, HonoursTheModulesZeroGradAndFreezing) {
  const auto loop = [](Net& net, const Trainee& trainee) {
    trainee.loss(0).backward();
    net.named_parameters()["head.bias"].set_requires_grad(false);
    const Tensor loss = trainee.loss(1);
    net.zero_grad();
    loss.backward();
  };
  const auto net = unsharded(mlp);
  const auto model = sharded(mlp);
  loop(*net, reference_trainee(net));
  loop(model.module(), sharded_trainee(model));
  expect_same_weights(sharded_trainee(model), reference_trainee(net));
}

TEST(Adoption, ClipsATiedGradientOnce) {
  const Tensor tied = at::zeros({1});
  tied.mutable_grad() = at::full({1}, 4.0);
  EXPECT_EQ(shardine::clip_grad_norm_({tied, tied}, 2), 4);
  EXPECT_NEAR(tied.grad().item<double>(), 2, 1e-5);
}

TEST(Adoption, LetsABackwardSelectShards) {
  expect_reference(mlp, [](const Trainee& trainee) {
    const std::vector<Tensor> inputs{trainee.parameters[0].local()};
    trainee.loss(0).backward({}, std::nullopt, false, inputs);
  });
  const Trainee trainee = sharded_trainee(sharded(mlp));
  EXPECT_TRUE(throws_with(
      [&] { torch::autograd::grad({trainee.loss(0)}, {trainee.parameters[0].local()}); },
      {"cannot return the gradient", "'first.weight'"}));
}

}  // namespace
