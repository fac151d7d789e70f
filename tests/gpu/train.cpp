// usage: train cuda|simulated RANKS [kill]
// Trains from C++, where the plugin's NCCL backend carries the collectives, and compares the result
// with one process on the CPU. With `kill`, rank 1 dies in the middle of a backward.

#include "accelerator/accelerator.h"

#include <shardine/launch.h>
#include <shardine/optim/optimizer.h>
#include <shardine/sharded.h>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>

#include <csignal>
#include <iostream>

namespace {

namespace nn = torch::nn;

constexpr int kSteps = 4;
constexpr shardine::optim::SGD::Options kOptions{.lr = 0.1, .momentum = 0.9, .max_grad_norm = 0.5};

nn::Sequential new_net() {
  torch::manual_seed(0);
  nn::Sequential net(shardine::unit(nn::Linear(16, 37)), nn::Tanh(),
                     shardine::unit(nn::Linear(37, 16)), nn::Linear(16, 3));
  return net;
}

at::Tensor batch_of(int step, int rank) {
  return at::randn({8, 16}, at::make_generator<at::CPUGeneratorImpl>((100 * step) + rank));
}

std::vector<at::Tensor> train_alone(int ranks) {
  nn::Sequential net = new_net();
  shardine::optim::SGD optimizer(net->parameters(), kOptions);
  for (int step = 0; step < kSteps; ++step) {
    for (int rank = 0; rank < ranks; ++rank) {
      net->forward(batch_of(step, rank)).square().mean().div(ranks).backward();
    }
    optimizer.step();
    optimizer.zero_grad();
  }
  return net->parameters();
}

void train(const shardine::Group& world, at::Device device, shardine::Mesh mesh, bool kills) {
  const auto model = shardine::shard(new_net(), world, {.mesh = mesh, .device = device});
  shardine::optim::SGD optimizer(model.parameters(), kOptions);
  for (int step = 0; step < kSteps; ++step) {
    const at::Tensor loss = model(batch_of(step, world.rank()).to(device)).square().mean();
    if (kills && step == 2 && world.rank() == 1) {
      model.module().parameters()[0].register_hook(
          [](const at::Tensor& /*gradient*/) { std::ignore = std::raise(SIGKILL); });
    }
    loss.backward();
    optimizer.step();
    optimizer.zero_grad();
  }
  const std::vector<at::Tensor> expected = train_alone(world.size());
  for (size_t index = 0; index < expected.size(); ++index) {
    TORCH_CHECK(model.parameters()[index].whole().cpu().allclose(expected[index], 1e-4, 1e-5),
                "parameter ", index, " differs from that of one process");
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 2) {
    std::cerr << "usage: train cuda|simulated RANKS [kill]\n";
    return 2;
  }
  return shardine::launch({.ranks = std::stoi(words[1])}, [&](const shardine::Group& world) {
    if (words[0] == "simulated") {
      simulated_install();
      simulated_offer_backend(true);
    }
    const at::Device device(words[0]);
    train(world, device, {.replicas = 1, .shards = world.size()}, words.size() > 2);
    if (world.size() % 2 == 0) {
      train(world, device, {.replicas = 2, .shards = world.size() / 2}, /*kills=*/false);
    }
    TORCH_CHECK(*simulated_take_races() == '\0', "streams race");
    std::cout << c10::str("rank ", world.rank(), " matches on ", batch_of(0, 0).to(device).device(),
                          "\n");
  });
}
