#include <shardine/shardine.h>

#include <torch/nn.h>

#include <iostream>

int main() {
  return shardine::launch({.ranks = 2}, [](const shardine::Group& world) {
    namespace nn = torch::nn;
    const nn::Sequential net(shardine::unit(nn::Linear(8, 64)), nn::GELU(),
                             shardine::unit(nn::Linear(64, 1)));
    const auto model = shardine::shard(net, world);
    shardine::optim::AdamW optimizer(model.parameters(), {.lr = 1e-2, .max_grad_norm = 1.0});

    torch::manual_seed(world.rank());  // each rank draws its own batches
    for (int step = 0; step <= 200; ++step) {
      const auto x = torch::randn({32, 8});
      const auto loss = torch::mse_loss(model(x), x.sum(1, /*keepdim=*/true));
      loss.backward();
      optimizer.step();
      optimizer.zero_grad();
      if (step % 50 == 0 && world.rank() == 0) {
        std::cout << "step " << step << "  loss " << loss.item<float>() << '\n';
      }
    }
  });
}
