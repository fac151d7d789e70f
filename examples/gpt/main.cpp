#include "flags.h"
#include "gpt.h"
#include "text.h"

#include <shardine/shardine.h>

#include <chrono>
#include <fstream>
#include <iomanip>
#include <iostream>

namespace {

using Model = shardine::Sharded<GptImpl>;

constexpr GptConfig kConfig{.vocabulary = 256, .context = 64, .width = 128, .layers = 4};
constexpr int64_t kWindow = kConfig.context + 1;
constexpr int64_t kBatch = 16;  // windows per rank
constexpr int64_t kMostHeldOutWindows = 1024;
constexpr int kReports = 20;

/// This process's share of the memory in use, in MB: a page that two ranks map counts half.
double memory_in_use() {
  std::ifstream file("/proc/self/smaps_rollup");
  double total = 0;
  for (std::string word; file >> word;) {
    if (double kilobytes = 0; (word == "Pss_Anon:" || word == "Pss_Shmem:") && file >> kilobytes) {
      total += kilobytes / 1000;
    }
  }
  return total;
}

torch::Tensor loss_on(const Model& model, const torch::Tensor& windows) {
  const auto bytes = windows.to(torch::kLong);
  return loss_of(model(bytes.slice(1, 0, -1)), bytes.slice(1, 1));
}

void train(const Model& model, const torch::Tensor& text, int steps, std::ostream& out) {
  const shardine::Group& world = model.group();
  shardine::optim::AdamW optimizer(
      model.parameters(),
      {.lr = 3e-3, .betas = {0.9, 0.99}, .weight_decay = 0.1, .max_grad_norm = 1.0});
  shardine::optim::Schedule schedule(
      optimizer, shardine::optim::warmup(steps / 20) * shardine::optim::cosine(steps, 0.05));
  const auto windows = text.unfold(0, kWindow, 1);

  auto reported_at = std::chrono::steady_clock::now();
  double loss_sum = 0;
  for (int step = 1, unreported = 1; step <= steps; ++step, ++unreported) {
    const auto loss =
        loss_on(model, windows.index_select(0, torch::randint(windows.size(0), {kBatch})));
    loss.backward();
    optimizer.step();
    optimizer.zero_grad();
    schedule.step();

    loss_sum += loss.item<double>();
    if (step == steps || unreported >= std::min(steps / kReports, 100)) {
      const auto sums = world.sum(torch::tensor({loss_sum, memory_in_use()}));
      const auto now = std::chrono::steady_clock::now();
      const double batches = unreported * world.size();
      const double seconds =
          std::chrono::duration<double>(now - std::exchange(reported_at, now)).count();
      out << "step " << std::setw(5) << step << '/' << steps << "  loss " << std::setprecision(3)
          << sums[0].item<double>() / batches << std::setprecision(0) << "  "
          << batches * kBatch * kConfig.context / seconds << " tokens/s  " << sums[1].item<double>()
          << " MB\n"
          << std::flush;
      loss_sum = 0;
      unreported = 0;
    }
  }
}

/// Every rank makes as many calls, so those that run out of windows repeat one with no weight.
double held_out_loss(const Model& model, const torch::Tensor& text) {
  const shardine::Group& world = model.group();
  const auto windows = text.unfold(0, kWindow, kConfig.context).slice(0, 0, kMostHeldOutWindows);
  double sum = 0;
  for (const auto& round : windows.split(kBatch * world.size())) {
    const auto own = round.tensor_split(world.size())[world.rank()];
    sum += static_cast<double>(own.size(0)) *
           loss_on(model, own.size(0) > 0 ? own : round.slice(0, 0, 1)).item<double>();
  }
  return world.sum(torch::tensor(sum)).item<double>() / static_cast<double>(windows.size(0));
}

std::string sample(const Model& model, const torch::Tensor& prompt, int length) {
  auto bytes = prompt.to(torch::kLong).unsqueeze(0);
  for (int i = 0; i < length; ++i) {
    const auto logits = model(bytes.slice(1, -kConfig.context)).select(1, -1);
    bytes = torch::cat({bytes, torch::multinomial(torch::softmax(logits / 0.7, 1), 1)}, 1);
  }
  bytes = bytes.slice(1, prompt.size(0)).to(torch::kByte).contiguous();
  return {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()};
}

void run(const shardine::Group& world, const Flags& flags, std::string& text) {
  std::ostream out(world.rank() == 0 ? std::cout.rdbuf() : nullptr);
  out << std::fixed;
  const auto bytes = torch::from_blob(text.data(), {std::ssize(text)}, torch::kByte);
  const int64_t split = bytes.size(0) - (bytes.size(0) / 10);

  torch::manual_seed((int64_t{flags.seed} * world.size()) + world.rank());
  const Model model = shardine::shard(Gpt(kConfig), world);
  int64_t parameters = 0;
  for (const shardine::Shard& shard : model.parameters()) {
    parameters += c10::multiply_integers(shard.shape());
  }
  out << "Training a GPT of " << parameters << " parameters on " << split << " bytes, on "
      << world.size() << (world.size() == 1 ? " rank (" : " ranks (") << world.transport() << ")\n"
      << std::flush;
  train(model, bytes.slice(0, 0, split), flags.steps, out);

  const torch::NoGradGuard no_grad;
  const auto held_out = bytes.slice(0, split);
  out << "\nsample:\n"
      << printable(sample(model, held_out.slice(0, 0, kConfig.context), 400)) << "\n\n";
  out << "held-out loss: " << std::setprecision(3) << held_out_loss(model, held_out) << '\n'
      << std::flush;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const Flags flags = parse_flags(argc, argv);
    if (flags.help) {
      std::cout << usage();
      return 0;
    }
    std::string text = read_text(flags.text, 10 * kWindow);
    return shardine::launch({.ranks = flags.ranks},
                            [&](const shardine::Group& world) { run(world, flags, text); });
  } catch (const std::exception& error) {
    std::cerr << "gpt: " << error.what() << '\n';
    return 2;
  }
}
