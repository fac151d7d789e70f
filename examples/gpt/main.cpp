#include "flags.h"
#include "gpt.h"
#include "text.h"

#include <shardine/shardine.h>

#include <filesystem>
#include <iomanip>
#include <iostream>

namespace {

namespace optim = shardine::optim;

constexpr GptConfig kConfig{.vocabulary = 256, .context = 64, .width = 128, .layers = 4};
constexpr int64_t kMostHeldOutBytes = 1024 * kConfig.context;

std::string sample(const shardine::Sharded<GptImpl>& model, const torch::Tensor& prompt,
                   int length) {
  const torch::NoGradGuard no_grad;
  auto bytes = prompt.to(torch::kLong).unsqueeze(0);
  for (int i = 0; i < length; ++i) {
    const auto logits = model(bytes.slice(1, -kConfig.context)).select(1, -1);
    bytes = torch::cat({bytes, torch::multinomial(torch::softmax(logits / 0.7, 1), 1)}, 1);
  }
  bytes = bytes.slice(1, prompt.size(0)).to(torch::kByte).contiguous();
  return {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()};
}

shardine::SummedLoss token_loss(const torch::Tensor& logits, const torch::Tensor& targets) {
  const auto tokens = static_cast<double>(targets.numel());
  return {.sum = loss_of(logits.to(torch::kFloat), targets) * tokens, .count = tokens};
}

/// The first of runs/gpt-1, runs/gpt-2 and so on that rank 0 can make: no other job gets that one.
std::string new_run_folder(const shardine::Group& world) {
  const auto folder = [](int64_t number) { return "runs/gpt-" + std::to_string(number); };
  int64_t number = 1;
  while (world.rank() == 0 && (std::filesystem::exists(folder(number)) ||
                               !std::filesystem::create_directories(folder(number)))) {
    ++number;
  }
  return folder(world.broadcast(torch::tensor(number)).item<int64_t>());
}

template <typename Optimizer>
Optimizer::Options with_memory_flags(const Flags& flags, typename Optimizer::Options options) {
  options.state_dtype = flags.small_state ? std::optional(torch::kInt8) : std::nullopt;
  options.stochastic_rounding = flags.bf16;
  options.step_in_backward = flags.step_in_backward;
  return options;
}

void run(const shardine::Group& world, const Flags& flags, std::string& text) {
  using shardine::Loader, shardine::Tokens, shardine::optim::cosine, shardine::optim::warmup;
  const auto bytes = torch::from_blob(text.data(), {std::ssize(text)}, torch::kByte);
  const int64_t split = bytes.size(0) - (bytes.size(0) / 10);
  const auto held_out = bytes.slice(0, split, split + kMostHeldOutBytes + 1);
  const Loader training(Tokens(bytes.slice(0, 0, split), {.context = kConfig.context, .stride = 1}),
                        {.batch_size = 16, .seed = static_cast<uint64_t>(flags.seed)});
  const Loader validation(Tokens(held_out, {.context = kConfig.context}), {.batch_size = 16});

  const std::string folder = flags.out.empty() ? new_run_folder(world) : flags.out;
  torch::manual_seed(flags.seed);
  Gpt gpt(kConfig);
  gpt->to(flags.bf16 ? torch::kBFloat16 : torch::kFloat);
  shardine::Trainer trainer(
      gpt, world,
      {.steps = flags.steps,
       .shard = {.mesh = shardine::Mesh{.replicas = flags.replicas,
                                        .shards = world.size() / flags.replicas}},
       .one_backward = true,
       .max_grad_norm = flags.clips ? std::optional(1.0) : std::nullopt,
       .schedule = warmup(flags.steps / 20) * cosine(flags.steps, 0.05),
       .validate_every = 200,
       .folder = folder,
       .checkpoint_every = 100,
       .log_every = std::clamp(flags.steps / 20, 1, 100),
       .count_name = "tokens"});
  std::vector<shardine::Shard> matrices;
  std::vector<shardine::Shard> others;
  for (const auto& [name, shard] : trainer.model().named_parameters()) {
    const bool is_hidden_matrix = name.starts_with("blocks") && shard.local().dim() == 2;
    (flags.muon && is_hidden_matrix ? matrices : others).push_back(shard);
  }
  optim::AdamW adamw(others, with_memory_flags<optim::AdamW>(
                                 flags, {.lr = 3e-3, .betas = {0.9, 0.99}, .weight_decay = 0.1}));
  std::optional<optim::Muon> muon;
  if (flags.muon) {
    muon.emplace(matrices,
                 with_memory_flags<optim::Muon>(
                     flags, {.lr = 3e-3, .adjust_lr_fn = optim::rules::AdjustLr::kMatchRmsAdamW}));
  }
  const auto optimizers = muon ? shardine::Optimizers(*muon, adamw) : shardine::Optimizers(adamw);

  std::ostream out(world.rank() == 0 ? std::cout.rdbuf() : nullptr);
  out << "Training a GPT on " << split << " bytes, on " << world.size()
      << (world.size() == 1 ? " rank (" : " ranks (") << world.transport() << ")\n"
      << std::flush;
  const double loss =
      trainer.fit(optimizers, token_loss, training, validation).metrics.at("val_loss");
  out << "\nsample:\n"
      << printable(sample(trainer.model(), held_out.slice(0, 0, kConfig.context), 400))
      << "\n\nloss curve: " << printable((std::filesystem::path(folder) / "loss.svg").string())
      << '\n'
      << "held-out loss: " << std::fixed << std::setprecision(3) << loss << '\n'
      << std::flush;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const Flags flags = parse_flags(argc, argv);
    std::string text = read_text(flags.text, 10 * (kConfig.context + 1));
    return shardine::launch({.ranks = flags.ranks},
                            [&](const shardine::Group& world) { run(world, flags, text); });
  } catch (const std::exception& error) {
    std::cerr << "gpt: " << printable(error.what()) << '\n';
    return 2;
  }
}
