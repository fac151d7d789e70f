// What the Trainer adds to a loop written by hand, on the workload wide. Both train the same model,
// and take turns step by step: the loop's step runs in a callback of the Trainer.

#include "gpt.h"

#include <shardine/shardine.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <iostream>

namespace {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

constexpr GptConfig kWide{.vocabulary = 8192, .context = 128, .width = 512, .layers = 8};
constexpr int kRounds = 100;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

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

  std::vector<double> with_trainer;
  std::vector<double> by_hand;
  std::vector<double> ratios;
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
    if (progress.step > 1) {
      with_trainer.push_back(Milliseconds(start - left_at).count());
      by_hand.push_back(Milliseconds(Clock::now() - start).count());
      ratios.push_back(with_trainer.back() / by_hand.back());
    }
    left_at = Clock::now();
  };
  trainer.fit(optimizer, loss_of, loader);
  if (world.rank() == 0) {
    std::cout << "wide, " << kRounds << " rounds: Trainer " << median(with_trainer)
              << " ms a step, by hand " << median(by_hand) << " ms; the Trainer adds "
              << (median(ratios) - 1) * 100 << "%\n";
  }
}

}  // namespace

int main() { return shardine::launch({.ranks = 2}, run); }
