#pragma once

// Runs one training loop twice: on a sharded model, and on the same model unsharded, where one
// process takes the batches of all ranks.

#include "world.h"

#include <shardine/shardine.h>

#include <ATen/CPUGeneratorImpl.h>
#include <torch/autograd.h>
#include <torch/nn.h>
#include <torch/optim/sgd.h>

#include <functional>
#include <memory>

namespace nn = torch::nn;

/// A module that is put together where it is used.
struct Net : nn::Module {
  using Forward = std::function<at::Tensor(const at::Tensor& x, int rank)>;

  template <typename Module>
  auto add(const std::string& name, Module module) {
    register_module(name, module.ptr());
    return module;
  }
  template <typename Module>
  auto add_unit(const std::string& name, const Module& module) {
    return add(name, shardine::unit(module));
  }
  /// Adds a unit whose members and forward `build` sets up.
  auto add_net(const std::string& name, const std::function<Forward(Net&)>& build) {
    return add_unit(name, make(build));
  }

  static std::shared_ptr<Net> make(const std::function<Forward(Net&)>& build) {
    auto net = std::make_shared<Net>();
    net->body = build(*net);
    return net;
  }

  at::Tensor forward(const at::Tensor& x, int rank) const { return body(x, rank); }
  Forward body;
};

using Build = std::function<Net::Forward(Net&)>;

/// Two units and a root, 5 wide at both ends.
inline Net::Forward mlp(Net& net) {
  auto first = net.add_unit("first", nn::Linear(5, 7));
  auto second = net.add_unit("second", nn::Linear(7, 7));
  auto head = net.add("head", nn::Linear(7, 5));
  return [=](const at::Tensor& x, int /*rank*/) mutable {
    return head(second(first(x).tanh()).tanh());
  };
}

inline at::Tensor batch_of(int step, int rank, at::ScalarType dtype = at::kFloat) {
  return at::randn({3, 5}, at::make_generator<at::CPUGeneratorImpl>((100 * step) + rank)).to(dtype);
}

/// What a loop sees of either model.
struct Trainee {
  std::vector<shardine::Shard> parameters;
  /// The loss of a step's batch.
  std::function<at::Tensor(int step)> loss;
  std::function<void(bool)> set_sync = [](bool /*on*/) {};
  std::function<void(at::ScalarType)> cast;

  /// Plain SGD shows a wrong scale, which Adam would hide.
  [[nodiscard]] torch::optim::SGD sgd() const {
    return torch::optim::SGD(shardine::local_tensors(parameters),
                             torch::optim::SGDOptions(0.1).momentum(0.9));
  }
};

inline void plain_loop(const Trainee& trainee) {
  auto optimizer = trainee.sgd();
  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    trainee.loss(step).backward();
    optimizer.step();
  }
}

inline Trainee reference_trainee(const std::shared_ptr<Net>& net) {
  Trainee trainee;
  for (const at::Tensor& parameter : net->parameters()) {
    if (std::ranges::none_of(trainee.parameters,
                             [&](const auto& seen) { return seen.local().is_same(parameter); })) {
      trainee.parameters.emplace_back(parameter);
    }
  }
  trainee.loss = [net, first = trainee.parameters[0]](int step) {
    std::vector<at::Tensor> losses;
    losses.reserve(world().size());
    for (int rank = 0; rank < world().size(); ++rank) {
      losses.push_back(
          net->forward(batch_of(step, rank, first.local().scalar_type()), rank).square().mean());
    }
    return at::stack(losses).mean();
  };
  trainee.cast = [net](at::ScalarType dtype) { net->to(dtype); };
  return trainee;
}

inline Trainee sharded_trainee(const shardine::Sharded<Net>& model) {
  const int rank = world().rank();
  return {.parameters = model.parameters(),
          .loss =
              [=](int step) {
                return model(batch_of(step, rank, model.parameters()[0].local().scalar_type()),
                             rank)
                    .square()
                    .mean();
              },
          .set_sync = [=](bool on) { model.set_requires_gradient_sync(on); },
          .cast = [=](at::ScalarType dtype) { model.to(dtype); }};
}

/// Each rank builds the model from a seed of its own; the reference has rank 0's.
inline shardine::Sharded<Net> sharded(const Build& build,
                                      const shardine::ShardOptions& options = {}) {
  torch::manual_seed(world().rank());
  return shardine::shard(Net::make(build), world(), options);
}

inline std::shared_ptr<Net> unsharded(const Build& build) {
  torch::manual_seed(0);
  return Net::make(build);
}

inline void expect_same_weights(const Trainee& actual, const Trainee& expected,
                                double tolerance = 1e-5) {
  ASSERT_EQ(actual.parameters.size(), expected.parameters.size());
  for (size_t i = 0; i < expected.parameters.size(); ++i) {
    SCOPED_TRACE("parameter " + std::to_string(i));
    const shardine::Shard& shard = actual.parameters[i];
    const at::Tensor& reference = expected.parameters[i].local();
    EXPECT_TRUE(is_close(shard.whole(), reference, tolerance));
    ASSERT_EQ(shard.local().grad().defined(), reference.grad().defined());
    if (reference.grad().defined()) {
      EXPECT_TRUE(is_close(shard.grad().whole(), reference.grad().to_dense(), tolerance));
    }
  }
}

inline void expect_reference(const Build& build,
                             const std::function<void(const Trainee&)>& loop = plain_loop,
                             double tolerance = 1e-5, const shardine::ShardOptions& options = {}) {
  const Trainee expected = reference_trainee(unsharded(build));
  loop(expected);
  const Trainee actual = sharded_trainee(sharded(build, options));
  loop(actual);
  expect_same_weights(actual, expected, tolerance);
}
