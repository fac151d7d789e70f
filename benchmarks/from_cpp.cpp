// The C++ side of from_cpp.py, on 2 ranks. Rank 0 prints a number for each measurement.
//
// usage: bench_from_cpp build [early]        a rank's peak while it builds 550M parameters
//        bench_from_cpp activations [recompute]   a rank's rise in a step of *busy*
//        bench_from_cpp FILE BATCH TOKENS    for each line read, a step of an export, and its loss

#include "device/host_memory.h"
#include "gpt.h"

#include <shardine/shardine.h>

#include <torch/nn.h>

#include <iostream>

namespace {

void print_most(const shardine::Group& world, double value) {
  const torch::Tensor all = world.sum(
      torch::one_hot(torch::tensor(world.rank()), world.size()).to(torch::kDouble) * value);
  if (world.rank() == 0) {
    std::cout << std::fixed << all.max().item<double>() << '\n' << std::flush;
  }
}

torch::nn::Sequential stock_layers() {
  torch::nn::Sequential layers;
  for (int i = 0; i < 44; ++i) {
    layers->push_back(shardine::unit(torch::nn::TransformerEncoderLayer(
        torch::nn::TransformerEncoderLayerOptions(1024, 16).dim_feedforward(4096))));
  }
  return layers;
}

/// With all that the process held before.
void measure_building(const shardine::Group& world, bool is_early) {
  const double before = shardine::detail::proportional_memory();
  shardine::detail::PeakMemory memory;
  const auto model =
      is_early ? shardine::shard(stock_layers, world) : shardine::shard(stock_layers(), world);
  print_most(world, before + memory.read());
}

/// The weights, the gradients and the allocator's memory for them are there before it measures.
void measure_activations(const shardine::Group& world, bool recompute) {
  const auto model =
      shardine::shard(Gpt(GptConfig{.vocabulary = 8192, .context = 256, .width = 512, .layers = 8}),
                      world, {.recompute = recompute});
  const auto loss_on = [&](int64_t rows, int64_t length) {
    const torch::Tensor tokens = torch::randint(8192, {rows, length});
    return loss_of(model(tokens), tokens);
  };
  loss_on(1, 2).backward();
  shardine::detail::return_freed_memory();
  const double before = shardine::detail::proportional_memory();
  shardine::detail::PeakMemory memory;
  const torch::Tensor loss = loss_on(4, 256);
  shardine::detail::return_freed_memory();
  print_most(world, shardine::detail::proportional_memory() - before);
  loss.backward();
  print_most(world, memory.read());
}

void time_steps(const shardine::Group& world, const char* path, int64_t rows, int64_t length) {
  const auto model = shardine::shard(shardine::load_exported(path), world);
  shardine::optim::AdamW optimizer(model.parameters());
  const torch::Tensor tokens = torch::arange(rows * length).reshape({rows, length});
  for (std::string line; std::getline(std::cin, line);) {
    const torch::Tensor loss = loss_of(model(tokens), tokens);
    loss.backward();
    optimizer.step();
    optimizer.zero_grad();
    std::cout << loss.item<double>() << '\n' << std::flush;
  }
}

}  // namespace

int main(int argc, char** argv) {
  return shardine::launch({.ranks = 2}, [&](const shardine::Group& world) {
    torch::set_num_threads(1);
    const std::string what = argv[1];
    if (what == "build") {
      measure_building(world, argc > 2);
    } else if (what == "activations") {
      measure_activations(world, argc > 2);
    } else {
      time_steps(world, argv[1], std::stoi(argv[2]), std::stoi(argv[3]));
    }
  });
}
