#include "reference.h"

namespace {

/// Blocks with dropout, a norm with statistics, a buffer that they write and read, and a tie.
Net::Forward busy_blocks(Net& net) {
  const nn::Linear tied(5, 5);
  const auto block = [&](Net& inner) -> Net::Forward {
    auto up = inner.add("up", nn::Linear(5, 5));
    auto norm = inner.add("norm", nn::BatchNorm1d(5));
    auto shared = inner.add("shared", tied);
    auto count = inner.register_buffer("count", at::ones({}));
    return [=](const at::Tensor& x, int) mutable {
      count.add_(0.25);
      return x + (shared(at::dropout(norm(up(x).to(at::kFloat)).to(x.dtype()).tanh(), 0.3, true)) *
                  count.item<double>());
    };
  };
  auto first = net.add_net("first", block);
  auto outer = net.add_net("outer", [&](Net& inner) -> Net::Forward {
    auto nested = inner.add_net("nested", block);
    auto after = inner.add("after", nn::Linear(5, 5));
    return [=](const at::Tensor& x, int rank) mutable {
      return after(nested(x.sin().mul(at::native::wrapped_scalar_tensor(2)), rank)).tanh();
    };
  });
  auto frozen = net.add_unit("frozen", nn::Linear(5, 5));
  frozen.module().weight.set_requires_grad(false);
  frozen.module().bias.set_requires_grad(false);
  return [=](const at::Tensor& x, int rank) {
    return frozen(outer(first(first(frozen(x), rank), rank), rank));
  };
}

struct Outcome {
  std::vector<at::Tensor> state;
  int64_t bytes_received;
};

Outcome outcome_of(shardine::ShardOptions options, bool recompute, bool autocast = false) {
  options.recompute = recompute;
  const auto model = sharded(busy_blocks, options);
  shardine::optim::SGD optimizer(model.parameters(), {.lr = 0.1});
  shardine::Summary before;
  for (int step = 0; step < 3; ++step) {
    before = shardine::summary();
    const at::Tensor loss = [&] {
      const shardine::Autocast scope(at::kCPU, at::kBFloat16, autocast);
      return model(batch_of(step, world().rank()).to(options.device), 0)
          .to(at::kFloat)
          .square()
          .mean();
    }();
    loss.backward({}, /*retain_graph=*/step == 0);
    if (step == 0) {
      loss.backward();
    }
    optimizer.step();
    optimizer.zero_grad();
  }
  Outcome outcome{{at::rand({3})}, (shardine::summary() - before).bytes_received};
  for (const auto& [name, shard] : model.state_dict()) {
    outcome.state.push_back(shard.local().cpu());
  }
  return outcome;
}

TEST(Recompute, GivesTheSameBitsAndGathersNoMore) {
  const std::vector<std::pair<shardine::ShardOptions, bool>> cases{
      {{}, false},
      {{}, true},
      {{.strategy = shardine::Strategy::kDdp}, false},
      {{.strategy = shardine::Strategy::kZero2}, false},
      {{.mp_policy = {.param_dtype = at::kBFloat16}}, false},
      {{.device = accelerator()}, false}};
  for (size_t index = 0; const auto& [options, autocast] : cases) {
    SCOPED_TRACE(index++);
    const Outcome expected = outcome_of(options, false, autocast);
    const Outcome actual = outcome_of(options, true, autocast);
    for (size_t i = 0; i < expected.state.size(); ++i) {
      EXPECT_TRUE(is_close(actual.state[i], expected.state[i], 0));
    }
    EXPECT_LE(actual.bytes_received, expected.bytes_received);
  }
}

TEST(Recompute, AUnitKeepsOnlyItsInputs) {
  for (const bool recompute : {false, true}) {
    c10::weak_intrusive_ptr<c10::StorageImpl> hidden{c10::intrusive_ptr<c10::StorageImpl>()};
    int runs = 0;
    const auto block = [&](Net& inner) -> Net::Forward {
      return [&, layer = inner.add("layer", nn::Linear(5, 5))](const at::Tensor& x, int) mutable {
        const at::Tensor activation = layer(x);
        hidden = activation.storage().getWeakStorageImpl();
        ++runs;
        return activation.sin();
      };
    };
    const auto model =
        sharded([&](Net& net) -> Net::Forward { return net.add_net("block", block); },
                {.recompute = recompute});
    const at::Tensor loss = model(batch_of(0, 0), 0).sum();
    EXPECT_EQ(hidden.expired(), recompute);
    loss.backward();
    EXPECT_TRUE(hidden.expired());
    EXPECT_EQ(runs, recompute ? 2 : 1);
  }
}

TEST(Recompute, ServesABackwardInsideTheForwardAndAGradientOfAGradient) {
  const Build build = [](Net& net) -> Net::Forward {
    auto block = net.add_net("block", [](Net& inner) -> Net::Forward {
      return [layer = inner.add("layer", nn::Linear(5, 5))](const at::Tensor& x, int) mutable {
        const at::Tensor input = x.detach().requires_grad_();
        const at::Tensor y = layer(input).tanh();
        return y + torch::autograd::grad({y.sum()}, {input}, {}, true, true)[0].sin();
      };
    });
    return block;
  };
  expect_reference(build, plain_loop, 1e-5, {.recompute = true});
}

struct ArgumentsImpl : nn::Module {
  nn::Linear layer = register_module("layer", nn::Linear(5, 6));
  at::Tensor forward(const at::Tensor& x, at::IntArrayRef shape, std::vector<at::Tensor>& seen,
                     const int* pointer = nullptr) {
    seen.push_back(layer(x).reshape(shape).sin());
    return seen.back().cos() * static_cast<int>(seen.size() + (pointer != nullptr ? 1 : 0));
  }
};
TORCH_MODULE(Arguments);

TEST(Recompute, KeepsACopyOfEachArgument) {
  const Build build = [](Net& net) -> Net::Forward {
    return [block = net.add_unit("block", Arguments())](const at::Tensor& x, int) {
      auto seen = std::make_unique<std::vector<at::Tensor>>();
      std::vector<int64_t> shape{9, 2};
      at::Tensor output = block(x, at::IntArrayRef(shape), *seen);
      shape = {2, 9};
      EXPECT_EQ(seen->size(), 1);
      return output;
    };
  };
  expect_reference(build, plain_loop, 1e-5, {.recompute = true});
}

TEST(Recompute, WhatCannotBeRunAgainThrows) {
  EXPECT_TRUE(
      throws_with([] { return shardine::shard(nn::Linear(2, 2), world(), {.recompute = true}); },
                  {"this model has none"}));
  const auto pointing = sharded(
      [](Net& net) -> Net::Forward {
        return [block = net.add_unit("block", Arguments())](const at::Tensor& x, int rank) {
          std::vector<at::Tensor> seen;
          return block(x, at::IntArrayRef{18}, seen, &rank);
        };
      },
      {.recompute = true});
  EXPECT_TRUE(throws_with([&] { return pointing(batch_of(0, 0), 0); }, {"'block'", "raw pointer"}));

  const auto model = sharded(mlp, {.recompute = true});
  const at::Tensor input = batch_of(0, 0);
  at::Tensor loss = model(input, 0).sum();
  input.add_(1);
  EXPECT_TRUE(throws_with([&] { loss.backward(); }, {"'first'", "argument that was written"}));
  loss = model(input, 0).sum();
  {
    const c10::NoGradGuard no_grad;
    model.named_parameters()[2].second.local().add_(1);
  }
  EXPECT_TRUE(throws_with([&] { loss.backward(); }, {"'second'", "weight that was written"}));
}

}  // namespace
