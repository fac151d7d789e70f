// Fine-tunes the model that export.py has written, on 2 ranks, and writes an adapter for peft.
//
//   python examples/lora/export.py book.txt runs/lora
//   build/examples/lora/lora runs/lora [STEPS]

#include <shardine/shardine.h>

#include <torch/nn/functional/loss.h>

#include <regex>

int main(int argc, char** argv) {
  return shardine::launch({.ranks = 2}, [&](const shardine::Group& world) {
    const std::filesystem::path folder = argc > 1 ? argv[1] : "runs/lora";
    const shardine::Tokens tokens(shardine::map_tokens(folder / "tokens.npy", torch::kInt),
                                  {.context = 64});
    shardine::Trainer trainer(shardine::load_exported(folder / "model.pt2"), world,
                              {.steps = argc > 2 ? std::stoi(argv[2]) : 100,
                               .folder = folder / "run",
                               .log_every = 1,
                               .save_frozen = false});
    shardine::optim::AdamW optimizer(trainer.parameters(), {.lr = 1e-3});
    const auto loss = [](const torch::Tensor& logits, const torch::Tensor& next) {
      return torch::nn::functional::cross_entropy(logits.flatten(0, 1), next.flatten());
    };
    trainer.fit(optimizer, loss, shardine::Loader(tokens, {.batch_size = 2, .shuffle = false}));

    // peft's files have only the adapter's weights, and leave its name out of theirs.
    const auto rename = [](const std::string& name) {
      const std::string key =
          std::regex_replace(name, std::regex(R"((\.lora_[AB])\.default)"), "$1");
      return key != name ? std::optional(key) : std::nullopt;
    };
    shardine::export_model(trainer.model(), folder / "adapter",
                           {.rename = rename, .file_stem = "adapter_model"});
  });
}
