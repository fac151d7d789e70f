// What the Trainer adds to a loop written by hand, on the workload wide. Both train the same model,
// and take turns step by step: the loop's step runs in a callback of the Trainer. For trainer.py,
// it prints the milliseconds of both in each round.

#include "gpt.h"

#include <shardine/shardine.h>

#include <chrono>
#include <iostream>

namespace {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

constexpr GptConfig kWide{.vocabulary = 8192, .context = 128, .width = 512, .layers = 8};
constexpr int kRounds = 100;

void run(const shardine::Group& world) {
  torch::set_num_threads(1);
  torch::manual_seed(0);
  const shardine::Loader loader(
      shardine::Tokens(torch::randint(kWide.vocabulary, {1'000'000}), {.context = kWide.context}),
      {});
  std::function<void(shardine::Progress&)> between_steps;
  shardine::Trainer trainer(Gpt(kWide), world,
                            {.steps = kRounds + 1,
                             .progress = false,
                             .callbacks = {std::make_shared<shardine::Every>(
                                 1, [&](auto& progress) { between_steps(progress); })}});
  shardine::optim::AdamW optimizer(trainer.parameters(), {.lr = 1e-5});

  Clock::time_point left_at;
  between_steps = [&](const shardine::Progress& progress) {
    world.barrier();
    const Clock::time_point start = Clock::now();
    const shardine::Batch batch =
        loader.get_batch({static_cast<size_t>((2 * progress.step) + world.rank())});
    loss_of(trainer.model()(batch.data), batch.target).backward();
    optimizer.step();
    optimizer.zero_grad();
    world.barrier();
    const Milliseconds by_hand = Clock::now() - start;
    if (progress.step > 1 && world.rank() == 0) {
      std::cout << Milliseconds(start - left_at).count() << ' ' << by_hand.count() << '\n';
    }
    left_at = Clock::now();
  };
  trainer.fit(optimizer, loss_of, loader);
}

}  // namespace

int main() { return shardine::launch({.ranks = 2}, run); }
