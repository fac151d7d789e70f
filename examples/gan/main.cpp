// A GAN that learns a ring of points, with two optimizers that the Trainer steps in turn.

#include <shardine/shardine.h>

#include <torch/data/datasets/tensor.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

#include <iostream>

namespace {

namespace nn = torch::nn;

constexpr int64_t kNoise = 8;

nn::Sequential mlp(int64_t inputs, int64_t outputs) {
  nn::Sequential layers(nn::Linear(inputs, 64), nn::SiLU(), nn::Linear(64, 64), nn::SiLU(),
                        nn::Linear(64, outputs));
  return layers;
}

struct Gan : nn::Module {
  torch::Tensor forward(int64_t count) const { return generator(torch::randn({count, kNoise})); }

  torch::Tensor critic_loss(const torch::Tensor& real) const {
    const auto scores = critic(torch::cat({real, forward(real.size(0))})).chunk(2);
    return (torch::softplus(-scores[0]) + torch::softplus(scores[1])).mean();
  }
  torch::Tensor generator_loss(int64_t count) const {
    return torch::softplus(-critic(forward(count))).mean();
  }

  shardine::Unit<nn::Sequential> generator =
      register_module("generator", shardine::unit(mlp(kNoise, 2)));
  shardine::Unit<nn::Sequential> critic = register_module("critic", shardine::unit(mlp(2, 1)));
};

std::vector<shardine::Shard> parameters_of(const shardine::ShardedModel& model,
                                           std::string_view part) {
  std::vector<shardine::Shard> shards;
  for (const auto& [name, shard] : model.named_parameters()) {
    if (name.starts_with(part)) {
      shards.push_back(shard);
    }
  }
  return shards;
}

void run(const shardine::Group& world) {
  torch::manual_seed(0);
  const auto ring = torch::view_as_real(
      torch::polar(2 + (0.05 * torch::randn(8192)), 6.2832 * torch::rand(8192)));
  const shardine::Loader points(torch::data::datasets::TensorDataset(ring), {.batch_size = 64});

  shardine::Trainer trainer(
      std::make_shared<Gan>(), world,
      {.steps = 1500, .schedule = shardine::optim::cosine(1500), .log_every = 250});
  const auto& model = trainer.model();
  const shardine::optim::Adam::Options adam{.lr = 3e-3, .betas = {0.5, 0.99}};
  shardine::optim::Adam critic(parameters_of(model, "critic."), adam);
  shardine::optim::Adam generator(parameters_of(model, "generator."), adam);

  torch::manual_seed(1 + world.rank());  // each rank draws its own noise
  trainer.fit(
      {critic, generator},
      [&](const shardine::Batch& batch, const shardine::Step& step) {
        return model.call([&](const Gan& gan) {
          return step.turn() == 0 ? gan.critic_loss(batch.data)
                                  : gan.generator_loss(batch.data.size(0));
        });
      },
      points);

  const torch::NoGradGuard no_grad;
  const auto radii = model(1000).norm(2, 1);
  if (world.rank() == 0) {
    std::cout << "The ring has radius 2. Samples have " << radii.mean().item<float>() << " +- "
              << radii.std().item<float>() << '\n';
  }
}

}  // namespace

int main() { return shardine::launch({.ranks = 2}, run); }
