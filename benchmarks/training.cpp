// The C++ contenders of training.py, which starts this once per rank so that both languages take
// turns in one run. For each name on standard input it takes a step, and prints the loss.

#include "compat/gloo_backend.h"
#include "gpt.h"

#include <shardine/shardine.h>

#include <torch/optim/adamw.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include <iostream>
#include <map>

namespace {

void serve(const std::filesystem::path& weights, const GptConfig& config, int64_t batch,
           const shardine::Group& world) {
  torch::set_num_threads(1);
  const auto gloo = shardine::detail::make_gloo_backend(
      c10::make_intrusive<c10d::FileStore>(weights / "store", world.size()),
      {.rank = world.rank(),
       .size = world.size(),
       .timeout = world.timeout(),
       .on_one_host = true});
  const auto new_model = [&] {
    Gpt model(config);
    shardine::load_pretrained(model, weights, {.group = world});
    return model;
  };
  Gpt alone = new_model();
  Gpt by_hand = new_model();
  const auto sharded = shardine::shard(new_model(), world);
  torch::optim::AdamW stock_optimizer(by_hand->parameters(), torch::optim::AdamWOptions(1e-5));
  shardine::optim::AdamW optimizer(sharded.parameters(), {.lr = 1e-5});

  torch::manual_seed(1 + world.rank());
  const auto tokens = torch::randint(config.vocabulary, {2, batch, config.context}).unbind(0);
  const auto backward = [&](auto& model) {
    auto loss = loss_of(model(tokens[0]), tokens[1]);
    loss.backward();
    return loss;
  };
  std::map<std::string, std::function<torch::Tensor()>> steps;
  steps["alone"] = [&] {
    auto loss = backward(alone);
    alone->zero_grad();
    return loss;
  };
  steps["shardine"] = [&] {
    auto loss = backward(sharded);
    optimizer.step();
    optimizer.zero_grad();
    return loss;
  };
  // What LibTorch users write today.
  steps["by-hand"] = [&] {
    auto loss = backward(by_hand);
    std::vector<c10::intrusive_ptr<c10d::Work>> pending;
    for (const auto& parameter : by_hand->parameters()) {
      std::vector<torch::Tensor> gradient{parameter.grad().div_(world.size())};
      pending.push_back(gloo->allreduce(gradient));
    }
    for (const auto& work : pending) {
      work->wait();
    }
    stock_optimizer.step();
    stock_optimizer.zero_grad();
    return loss;
  };
  for (std::string name; std::cin >> name;) {
    std::cout << steps.at(name)().item<double>() << '\n' << std::flush;
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() != 6) {
    std::cerr << "usage: bench_training WEIGHTS WIDTH LAYERS VOCABULARY BATCH CONTEXT\n";
    return 2;
  }
  return shardine::launch({}, [&](const shardine::Group& world) {
    const auto number = [&](size_t index) { return std::stol(words[index]); };
    serve(words[0],
          {.vocabulary = number(3), .context = number(5), .width = number(1), .layers = number(2)},
          number(4), world);
  });
}
