#include "reference.h"

namespace {

using at::Tensor;

TEST(Models, TrainFromRankZerosWeightsOnUnevenShards) { expect_reference(mlp); }

TEST(Models, TrainWithoutReshardingAfterForward) {
  expect_reference(mlp, plain_loop, 1e-5, {.reshard_after_forward = false});
}

TEST(Models, KeepTheirParameterNames) {
  std::vector<std::string> names;
  for (const auto& [name, shard] : sharded(mlp).named_parameters()) {
    names.push_back(name);
  }
  EXPECT_EQ(names, (std::vector<std::string>{"first.weight", "first.bias", "second.weight",
                                             "second.bias", "head.weight", "head.bias"}));
}

TEST(Models, GetTheBitsOfScalingAndThenSummingAsATree) {
  const auto net = unsharded(mlp);
  std::vector<std::vector<Tensor>> terms;
  terms.reserve(4);
  for (int rank = 0; rank < 4; ++rank) {
    terms.push_back(torch::autograd::grad({net->forward(batch_of(0, rank), rank).square().mean()},
                                          net->parameters()));
  }
  const Trainee trainee = sharded_trainee(sharded(mlp));
  trainee.loss(0).backward();
  for (size_t i = 0; i < trainee.parameters.size(); ++i) {
    const auto term = [&](int rank) {
      return terms[rank][i] * (rank < world().size() ? 1.0 / world().size() : 0);
    };
    EXPECT_TRUE(is_close(trainee.parameters[i].grad().whole(),
                         (term(0) + term(1)) + (term(2) + term(3)),
                         sums_in_order(at::kCPU) ? 0 : 1e-7));
  }
}

TEST(Models, TieAWeightAcrossUnits) {
  expect_reference([](Net& net) {
    const nn::Embedding table(7, 5);
    auto embed = net.add_unit("embed", table);
    auto middle = net.add_unit("middle", nn::Linear(5, 5));
    auto out = net.add_net("out", [&](Net& head) {
      return [weight = head.register_parameter("weight", table->weight)](const Tensor& x, int) {
        return at::linear(x, weight);
      };
    });
    return [=](const Tensor& x, int rank) { return out(middle(embed(x.argmax(1))), rank); };
  });
}

Net::Forward heads_by_rank(Net& net) {
  auto heads = net.add_net("heads", [](Net& unit) {
    std::vector<nn::Linear> list;
    for (const char* name : {"a", "b", "c", "never"}) {
      list.push_back(unit.add(name, nn::Linear(5, 7)));
    }
    return [=](const Tensor& x, int rank) mutable { return list[rank % 3](x); };
  });
  auto trunk = net.add_unit("trunk", nn::Linear(5, 5));
  return [=](const Tensor& x, int rank) { return heads(trunk(x), rank); };
}

TEST(Models, AverageAWeightThatOnlySomeRanksUse) { expect_reference(heads_by_rank); }

TEST(Models, LeaveAWeightThatNoRankUses) {
  const auto model = sharded(heads_by_rank);
  const shardine::Shard unused = model.parameters()[6];
  const Tensor before = unused.whole();
  shardine::optim::AdamW optimizer(model.parameters(), {.weight_decay = 0.5});
  sharded_trainee(model).loss(0).backward();
  optimizer.step();
  EXPECT_FALSE(unused.local().grad().defined());
  EXPECT_TRUE(unused.whole().equal(before));
  EXPECT_TRUE(optimizer.state_dict().state[6].empty());
  EXPECT_EQ(optimizer.state_dict().state[0].at("step").item<int>(), 1);
}

TEST(Models, MayLeaveAUnitOutOfTheLossOnSomeRanks) {
  expect_reference([](Net& net) {
    auto trunk = net.add_unit("trunk", nn::Linear(5, 5));
    auto left = net.add_unit("left", nn::Linear(5, 7));
    auto right = net.add_unit("right", nn::Linear(5, 7));
    return [=](const Tensor& x, int rank) {
      const Tensor hidden = trunk(x);
      return std::array{left(hidden), right(hidden)}.at(rank % 2);
    };
  });
}

TEST(Models, TrainAScalarAndWeightsWithFewerRowsThanRanks) {
  const auto build = [](Net& net) {
    const Tensor temperature = net.register_parameter("temperature", at::rand({}) + 1);
    const Tensor nothing = net.register_parameter("nothing", at::empty({0, 3}));
    auto narrow = net.add_unit("narrow", nn::Linear(5, 2));
    auto single = net.add_unit("single", nn::Linear(2, 1));
    return [=](const Tensor& x, int) { return (single(narrow(x)) / temperature) + nothing.sum(); };
  };
  expect_reference(build, [](const Trainee& trainee) {
    shardine::optim::SGD optimizer(trainee.parameters,
                                   {.lr = 0.1, .momentum = 0.9, .max_grad_norm = 0.01});
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      trainee.loss(step).backward();
      optimizer.step();
    }
  });
}

TEST(Models, TrainAroundFrozenWeightsAndReleaseThem) {
  Tensor frozen;
  const auto build = [&](Net& net) {
    Net::Forward forward = mlp(net);
    frozen = net.named_parameters()["second.weight"].set_requires_grad(false);
    net.named_parameters()["second.bias"].set_requires_grad(false);
    net.named_parameters()["first.weight"].set_requires_grad(false);
    return forward;
  };
  expect_reference(build);
  const Trainee trainee = sharded_trainee(sharded(build));
  trainee.loss(0).backward();
  EXPECT_TRUE(
      throws_with([&] { return frozen.sum(); }, {"'second.weight' of unit 'second'", "sharded"}));
}

TEST(Models, MixDtypesInOneUnit) {
  const auto build = [](Net& net) {
    auto block = net.add_net("block", [](Net& unit) {
      auto norm = unit.add("norm", nn::LayerNorm(nn::LayerNormOptions({5})));
      auto linear = unit.add("linear", nn::Linear(5, 7));
      linear->to(at::kBFloat16);
      return [=](const Tensor& x, int) mutable {
        return linear(norm(x).to(at::kBFloat16)).to(at::kFloat);
      };
    });
    return [=](const Tensor& x, int rank) { return block(x, rank); };
  };
  expect_reference(build, plain_loop, 1e-2);
}

TEST(Models, TrainComplexAndSparseGradients) {
  expect_reference(
      [](Net& net) {
        const Tensor phases = net.register_parameter("gain", at::randn({5}));
        const Tensor weight =
            net.register_parameter("weight", at::randn({7, 5}, at::kComplexFloat) / 4);
        auto table = net.add_unit("table", nn::Embedding(nn::EmbeddingOptions(7, 5).sparse(true)));
        return [=](const Tensor& x, int) {
          return at::linear(at::complex(table(x.argmax(1)), x * phases), weight.conj()).abs();
        };
      },
      [](const Trainee& trainee) { trainee.loss(0).backward(); });
}

TEST(Models, TakeRankZerosBuffers) {
  const auto model = sharded([](Net& net) {
    net.register_buffer("mask", at::full({2, 3}, world().rank() + 7));
    net.register_buffer("spread", at::full({1}, world().rank() + 7.0).expand({4}));
    return mlp(net);
  });
  EXPECT_TRUE(model.module().buffers()[0].equal(at::full({2, 3}, 7)));
  EXPECT_TRUE(model.module().buffers()[1].equal(at::full({4}, 7.0)));
}

TEST(Models, KeepChannelsLast) {
  expect_reference([](Net& net) {
    const nn::Conv2d layer(nn::Conv2dOptions(3, 5, 2));
    layer->weight.set_data(layer->weight.contiguous(at::MemoryFormat::ChannelsLast));
    auto convolution = net.add_unit("convolution", layer);
    auto after = net.add_net("after", [&](Net& unit) {
      return [weight = unit.register_parameter("weight", layer->weight)](const Tensor& x, int) {
        EXPECT_TRUE(weight.is_contiguous(at::MemoryFormat::ChannelsLast));
        return x;
      };
    });
    return [=](const Tensor& x, int rank) {
      return after(convolution(x.view({1, 3, 5, 1}) * x[0]), rank);
    };
  });
}

struct Nested {
  int count;
  std::map<std::string, std::vector<Tensor>> parts;
  std::optional<Tensor> extra;
};

struct NestedImpl : nn::Module {
  Nested forward(const Tensor& x) {
    return {.count = 1, .parts = {{"all", {linear(x), linear->weight[0]}}}, .extra = linear->bias};
  }
  nn::Linear linear = register_module("linear", nn::Linear(5, 5));
};

TEST(Models, ReturnNestedOutputsAndViewsOfWeights) {
  expect_reference([](Net& net) {
    auto before = net.add_unit("before", nn::Linear(5, 5));
    auto nested = net.add_unit("nested", std::make_shared<NestedImpl>());
    return [=](const Tensor& x, int) {
      Nested out = nested(before(x));
      return out.parts["all"][0] * out.parts["all"][1] * out.extra.value();
    };
  });
}

TEST(Models, MayEditAUnitsOutputInPlace) {
  expect_reference([](Net& net) {
    auto first = net.add_unit("first", nn::Linear(5, 7));
    auto second = net.add_unit("second", nn::Linear(7, 7));
    return [=](const Tensor& x, int) { return second(first(x.unsqueeze(0)).relu_()).mul_(2); };
  });
}

TEST(Models, CallAUnitSeveralTimes) {
  expect_reference([](Net& net) {
    auto cell = net.add_unit("cell", nn::Linear(5, 5));
    auto other = net.add_unit("other", nn::Linear(5, 5));
    return [=](const Tensor& x, int) { return cell(other(cell(cell(x).tanh()))); };
  });
}

TEST(Models, TrainAUnitLargerThanTheStagingArea) {
  expect_reference(
      [](Net& net) {
        auto wide = net.add_unit("wide", nn::Linear(5, 2'000'003));
        return [=](const Tensor& x, int) { return wide(x) * 300; };
      },
      [](const Trainee& trainee) { trainee.loss(0).backward(); });
}

TEST(Models, RunAnotherMethodThroughCallAndRefuseItOutside) {
  const auto model = sharded(mlp);
  const auto encode = [](Net& net) {
    return at::linear(batch_of(0, 0).repeat({1, 2}).slice(1, 0, 7),
                      net.named_parameters()["head.weight"]);
  };
  EXPECT_TRUE(
      throws_with([&] { encode(model.module()); }, {"'head.weight' of unit 'Net'", "unshard()"}));
  EXPECT_TRUE(is_close(model.call(encode), encode(*unsharded(mlp))));
}

TEST(Models, FollowACastAfterWrapping) {
  expect_reference(
      mlp,
      [](const Trainee& trainee) {
        trainee.cast(at::kDouble);
        plain_loop(trainee);
      },
      1e-12);
  expect_reference(mlp, [](const Trainee& trainee) {
    plain_loop(trainee);
    trainee.cast(at::kDouble);
    plain_loop(trainee);
  });
}

TEST(Models, AdoptShardsThatSomeRanksReplace) {
  expect_reference(mlp, [](const Trainee& trainee) {
    plain_loop(trainee);
    const Tensor& shard = trainee.parameters[0].local();
    world().rank() == 0 ? shard.set_data(shard.detach() * 2) : void(shard.variable_data().mul_(2));
    plain_loop(trainee);
  });
}

Build editing(const std::function<void(const Tensor& weight, int rank)>& edit) {
  return [=](Net& net) {
    auto before = net.add_unit("before", nn::Linear(5, 5));
    auto edited = net.add_net("edited", [&](Net& unit) {
      return [=, linear = unit.add("linear", nn::Linear(5, 7))](const Tensor& x, int rank) mutable {
        edit(linear->weight, rank);
        return linear(x);
      };
    });
    return [=](const Tensor& x, int rank) { return edited(before(x), rank); };
  };
}

TEST(Models, KeepAnEditOfAWeightThatAllRanksMake) {
  expect_reference(
      editing([](const Tensor& weight, int) { weight.variable_data().clamp_(-0.2, 0.2); }));
  expect_reference(editing(
      [](const Tensor& weight, int) { weight.set_data(weight.detach().clamp(-0.2, 0.2)); }));
}

TEST(Models, RefuseAndUndoAnEditThatDiffersByRank) {
  bool is_editing = true;
  const Build build = editing([&](const Tensor& weight, int rank) {
    if (is_editing && rank == 1) {
      weight.variable_data()[0][0].add_(1);
    }
  });
  const Trainee actual = sharded_trainee(sharded(build));
  if (world().size() > 1) {
    EXPECT_TRUE(throws_with([&] { actual.loss(0); }, {"of unit 'edited'", "rank 1", "edit"}));
  }
  is_editing = false;
  const Trainee expected = reference_trainee(unsharded(build));
  plain_loop(expected);
  plain_loop(actual);
  expect_same_weights(actual, expected);
}

TEST(Models, ShowTheirWeightsWhenUnshardedEarly) {
  const auto model = sharded(mlp);
  const Trainee expected = reference_trainee(unsharded(mlp));
  model.unshard();
  for (size_t i = 0; i < expected.parameters.size(); ++i) {
    EXPECT_TRUE(model.module().parameters()[i].equal(expected.parameters[i].local()));
  }
  model.reshard();
  plain_loop(expected);
  plain_loop(sharded_trainee(model));
  expect_same_weights(sharded_trainee(model), expected);
}

TEST(Models, ShareOneCopyOfEachWeightOnAHost) {
  Tensor seen;
  const auto model = sharded([&](Net& net) {
    return [&, weight = net.register_parameter("weight", at::zeros({8, 5}))](const Tensor& x, int) {
      // No rank may write its shard here. Doing so shows whether the others read the same memory.
      seen.variable_data().fill_(1);
      world().barrier();
      return weight.sum() + (x.sum() * 0);
    };
  });
  seen = model.parameters()[0].local();
  const torch::NoGradGuard no_grad;
  EXPECT_EQ(model(batch_of(0, 0), 0).item<int>(), world().transport().ends_with("gloo") ? 0 : 40);
  EXPECT_EQ(seen.storage().nbytes(), seen.nbytes());
}

TEST(Models, EvaluationUsesRank0sRunningStatistics) {
  const auto model = shardine::shard(
      nn::Sequential(nn::Linear(5, 7), shardine::unit(nn::BatchNorm1d(7))), world());
  model(batch_of(0, world().rank())).sum().backward();
  const at::Tensor own = model.module().buffers()[0].clone();
  const at::Tensor first = world().broadcast(own);
  EXPECT_EQ(own.equal(first), world().rank() == 0);
  model.module().eval();
  const at::Tensor score = model(batch_of(9, 0)).detach();
  EXPECT_TRUE(model.module().buffers()[0].equal(first));
  EXPECT_TRUE(score.equal(world().broadcast(score)));
}

TEST(Models, AnEmbeddingWithMaxNormTrainsAsOnTheCombinedBatch) {
  expect_reference([](Net& net) -> Net::Forward {
    auto table = net.add_unit("table", nn::Embedding(nn::EmbeddingOptions(9, 5).max_norm(1)));
    return
        [=](const at::Tensor& x, int rank) { return x * table(torch::tensor({0, 1 + rank, 8})); };
  });
}

}  // namespace
