// A training step from C++, beside forward and backward alone and the loop that LibTorch users
// write by hand. usage: bench_training [wide] [deep] [busy]

#include "comm/gloo/gloo_backend.h"
#include "gpt.h"

#include <shardine/shardine.h>

#include <torch/optim/adamw.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <iomanip>
#include <iostream>

namespace {

struct Workload {
  std::string_view name;
  GptConfig config;
  int64_t batch;
  int rounds;
  int steps_per_round;
};

constexpr std::array kWorkloads{
    Workload{"wide", {.vocabulary = 8192, .context = 128, .width = 512, .layers = 8}, 1, 15, 2},
    Workload{"deep", {.vocabulary = 512, .context = 32, .width = 128, .layers = 24}, 1, 31, 5},
    Workload{"busy", {.vocabulary = 8192, .context = 256, .width = 512, .layers = 8}, 4, 5, 1}};

struct Contender {
  std::string_view name;
  std::function<torch::Tensor()> step;
  std::vector<double> milliseconds = {};
  double last_loss = 0;
};

double quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  return values[std::lround(share * static_cast<double>(values.size() - 1))];
}

c10::intrusive_ptr<c10d::Backend> plain_gloo(const shardine::Group& world) {
  const auto job = world.broadcast(torch::tensor(::getpid())).item<int64_t>();
  const auto file =
      std::filesystem::temp_directory_path() / ("shardine-bench-" + std::to_string(job));
  return shardine::detail::make_gloo_backend(
      c10::make_intrusive<c10d::FileStore>(file, world.size()), {.rank = world.rank(),
                                                                 .size = world.size(),
                                                                 .timeout = world.timeout(),
                                                                 .on_one_host = true});
}

/// Speeds drift on shared machines, so the contenders take turns. The first round warms up.
void take_turns(std::vector<Contender>& contenders, const Workload& workload,
                const shardine::Group& world) {
  for (int round = 0; round <= workload.rounds; ++round) {
    for (Contender& contender : contenders) {
      world.barrier();
      const auto start = std::chrono::steady_clock::now();
      for (int step = 0; step < workload.steps_per_round; ++step) {
        contender.last_loss = contender.step().item<double>();
      }
      world.barrier();
      const std::chrono::duration<double, std::milli> time =
          std::chrono::steady_clock::now() - start;
      if (round > 0) {
        contender.milliseconds.push_back(time.count() / workload.steps_per_round);
      }
    }
  }
}

void report(const std::vector<Contender>& contenders, const Workload& workload,
            const shardine::Group& world) {
  std::cout << std::fixed << workload.name << ", " << world.size() << " ranks ("
            << world.transport() << "), " << workload.rounds << " rounds\n"
            << "                      ms/step      quartiles   compute / step   last loss\n";
  for (const Contender& contender : contenders) {
    std::vector<double> ratios(contender.milliseconds.size());
    std::ranges::transform(contenders[0].milliseconds, contender.milliseconds, ratios.begin(),
                           std::divides());
    std::cout << "  " << std::left << std::setw(18) << contender.name << std::right
              << std::setprecision(1) << std::setw(9) << quantile(contender.milliseconds, 0.5)
              << std::setw(8) << quantile(contender.milliseconds, 0.25) << std::setw(7)
              << quantile(contender.milliseconds, 0.75) << std::setprecision(2) << std::setw(17)
              << quantile(ratios, 0.5) << std::setprecision(4) << std::setw(12)
              << contender.last_loss << '\n'
              << std::flush;
  }
}

void run(const Workload& workload, const shardine::Group& world, c10d::Backend& gloo) {
  const auto new_model = [&] {
    torch::manual_seed(0);
    return Gpt(workload.config);
  };
  Gpt alone = new_model();
  Gpt by_hand = new_model();
  const auto sharded = shardine::shard(new_model(), world);
  torch::optim::AdamW stock_optimizer(by_hand->parameters(), torch::optim::AdamWOptions(1e-5));
  shardine::optim::AdamW optimizer(sharded.parameters(), {.lr = 1e-5});

  torch::manual_seed(1 + world.rank());
  const auto tokens =
      torch::randint(workload.config.vocabulary, {2, workload.batch, workload.config.context})
          .unbind(0);
  const auto backward = [&](auto& model) {
    auto loss = loss_of(model(tokens[0]), tokens[1]);
    loss.backward();
    return loss;
  };
  const auto compute_step = [&] {
    auto loss = backward(alone);
    alone->zero_grad();
    return loss;
  };
  const auto shardine_step = [&] {
    auto loss = backward(sharded);
    optimizer.step();
    optimizer.zero_grad();
    return loss;
  };
  const auto step_by_hand = [&] {
    auto loss = backward(by_hand);
    std::vector<c10::intrusive_ptr<c10d::Work>> pending;
    for (const auto& parameter : by_hand->parameters()) {
      std::vector<torch::Tensor> gradient{parameter.grad().div_(world.size())};
      pending.push_back(gloo.allreduce(gradient));
    }
    for (const auto& work : pending) {
      work->wait();
    }
    stock_optimizer.step();
    stock_optimizer.zero_grad();
    return loss;
  };

  std::vector<Contender> contenders{{"compute alone", compute_step},
                                    {"Shardine", shardine_step},
                                    {"all-reduce by hand", step_by_hand}};
  take_turns(contenders, workload, world);
  if (world.rank() == 0) {
    report(contenders, workload, world);
  }
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<std::string_view> names(argv + 1, argv + argc);
  if (names.empty()) {
    names = {"wide", "deep"};
  }
  std::vector<Workload> chosen;
  for (const std::string_view name : names) {
    const auto* found = std::ranges::find(kWorkloads, name, &Workload::name);
    if (found == kWorkloads.end()) {
      std::cerr << "usage: bench_training [wide] [deep] [busy]\n";
      return 2;
    }
    chosen.push_back(*found);
  }
  return shardine::launch({.ranks = 2}, [&](const shardine::Group& world) {
    torch::set_num_threads(1);
    const auto gloo = plain_gloo(world);
    for (const Workload& workload : chosen) {
      run(workload, world, *gloo);
    }
  });
}
