#include "folder.h"
#include "reference.h"

#include <fstream>
#include <thread>

namespace open_trainer {
namespace {

using shardine::Batch;
using shardine::Loader;
using shardine::Progress;
using shardine::TrainerOptions;
using OpenTrainer = InFolder;

/// Sample i is i in all its columns, with noise from torch's generator.
struct Noisy {
  [[nodiscard]] static size_t size() { return 22; }
  [[nodiscard]] Batch get_batch(const std::vector<size_t>& indices) const {
    const at::Tensor rows =
        torch::tensor(std::vector<int64_t>(indices.begin(), indices.end())).unsqueeze(1) / 10;
    const at::Tensor noise = at::rand({rows.size(0), 5}) + at::randn_like(rows) + at::randperm(5) +
                             at::dropout(rows, 0.5, true);
    return {rows + (noise * loudness)};
  }
  double loudness = 0.1;
};

/// Each rank has another number of batches, and a counter that goes on from epoch to epoch.
struct Counting {
  void start(int64_t /*epoch*/) { read = 0; }
  std::optional<Batch> next() {
    if (read == 3 + (2 * world().rank())) {
      return std::nullopt;
    }
    return Batch{at::full({1 + (read++ % 2), 5}, static_cast<double>(++total) / 10) +
                 (at::rand({5}) * loudness)};
  }
  [[nodiscard]] std::string state() const {
    return {static_cast<char>(read), static_cast<char>(-total), '\0'};
  }
  void restore(const std::string& state) {
    read = static_cast<uint8_t>(state[0]);
    total = -state[1];
  }
  double loudness = 0.1;
  int read = 0;
  int total = 0;
};

Net::Forward with_frozen_first(Net& net) {
  Net::Forward forward = mlp(net);
  net.parameters()[0].set_requires_grad(false);
  return forward;
}

struct Job {
  explicit Job(TrainerOptions options, double lr = 0.05, uint64_t seed = 0)
      : trainer(
            [seed] {
              torch::manual_seed(seed);
              return Net::make(with_frozen_first);
            },
            world(), (options.progress = false, options)),
        optimizer(trainer.parameters(), {.lr = lr, .momentum = 0.5}) {
    torch::manual_seed(world().rank());
  }

  auto loss() const {
    return [this](const Batch& batch, shardine::Step& step) {
      return at::dropout(trainer.model()(batch.data, 0), 0.1, step.is_training()).square().mean();
    };
  }
  template <typename... Loaders>
  Progress fit(const Loaders&... loaders) {
    return trainer.fit(optimizer, loss(), loaders...);
  }
  [[nodiscard]] at::Tensor weights() const {
    std::vector<at::Tensor> all;
    trainer.model().full_tensors(
        [&](const std::string&, const at::Tensor& full) { all.push_back(full.flatten()); });
    return at::cat(all);
  }

  shardine::Trainer<Net> trainer;
  shardine::optim::SGD optimizer;
};

at::Tensor weights_after(const TrainerOptions& options, const Loader<>& loader) {
  Job job(options);
  job.fit(loader);
  return job.weights();
}

bool has(const std::string& text, const char* part) { return text.find(part) != std::string::npos; }

class Warnings : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override { text += warning.msg(); }
  std::string text;

 private:
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

Loader<> noisy(int64_t workers, double loudness = 0.1) {
  return {Noisy{loudness}, {.batch_size = 2, .workers = workers}};
}

TEST_F(OpenTrainer, WorkersGiveTheSameBatchesAndAnExactResume) {
  const at::Tensor expected = weights_after({.steps = 14}, noisy(1));
  EXPECT_TRUE(weights_after({.steps = 14}, noisy(3)).equal(expected));
  weights_after({.steps = 5, .folder = folder}, noisy(4));
  EXPECT_TRUE(weights_after({.steps = 14, .folder = folder}, noisy(2)).equal(expected));
  EXPECT_FALSE(weights_after({.steps = 14}, noisy(1, 0)).equal(expected));
}

TEST_F(OpenTrainer, AWorkersErrorReachesTheFit) {
  Loader<> loader = noisy(2);
  loader.get_batch = [main = std::this_thread::get_id()](const auto&) -> Batch {
    throw std::runtime_error(main == std::this_thread::get_id() ? "no worker" : "a bad file");
  };
  EXPECT_TRUE(throws_with([&] { weights_after({}, loader); }, {"a bad file"}));
}

TEST_F(OpenTrainer, AStreamResumesExactlyAtEveryStep) {
  const auto stream = [](int64_t workers) { return Loader(Counting(), {.workers = workers}); };
  const at::Tensor expected = weights_after({.epochs = 2}, stream(0));
  for (int64_t step = 1; step < 2 * (1 + (2 * int64_t{world().size()})); ++step) {
    weights_after({.steps = step, .folder = folder}, stream(step % 3));
  }
  EXPECT_TRUE(weights_after({.epochs = 2, .folder = folder}, stream(2)).equal(expected));
}

TEST_F(OpenTrainer, EachSampleOfAStreamCountsOnce) {
  Job job({});
  const at::Tensor rows =
      job.trainer.predict([](const Batch& batch) { return batch.data; }, Loader(Counting{0}));
  double sum = 0;
  int64_t count = 0;
  for (int rank = 0; rank < world().size(); ++rank) {
    for (int read = 0; read < 3 + (2 * rank); ++read) {
      count += 1 + (read % 2);
      sum += (1 + (read % 2)) * (read + 1) / 10.0;
    }
  }
  EXPECT_EQ(rows.size(0), count);
  EXPECT_NEAR(rows.select(1, 0).sum().item<double>(), sum, 1e-4);
  const auto mean = [](const Batch& batch, shardine::Step&) { return batch.data.mean(); };
  EXPECT_NEAR(job.trainer.validate(mean, Loader(Counting{0})).at("val_loss"),
              sum / static_cast<double>(count), 1e-6);
}

TEST_F(OpenTrainer, ACallbackReachesTheModelTheOptimizersAndTheLog) {
  Job job({.steps = 1, .max_grad_norm = 1e-3, .folder = folder});
  job.trainer.add_callback(std::make_shared<shardine::Every>(1, [&](Progress& progress) {
    EXPECT_EQ(progress.module, &job.trainer.model().module());
    progress.log("tensors", static_cast<double>(progress.model->parameters().size()) +
                                progress.optimizers.at(0)->lr(0));
  }));
  const Progress progress = job.fit(noisy(0));
  EXPECT_EQ(progress.metrics.at("tensors"), 6.05);
  EXPECT_EQ(progress.metrics.at("grad_norm"), job.optimizer.grad_norm());
  const std::string table =
      (std::ostringstream() << std::ifstream(folder / "metrics.csv").rdbuf()).str();
  EXPECT_TRUE(has(table, "tensors,6.05") && has(table, "grad_norm"));
}

TEST_F(OpenTrainer, ValidationAndTheEndHaveTheAverageWhichAResumeKeeps) {
  const auto with_ema = [&](int64_t steps, const std::filesystem::path& path) {
    return TrainerOptions{
        .steps = steps,
        .validate_every = 2,
        .folder = path,
        .callbacks = {std::make_shared<shardine::Ema>(shardine::EmaOptions{0.75, false})}};
  };
  Job plain({.steps = 6});
  at::Tensor average = plain.weights();
  plain.trainer.add_callback(std::make_shared<shardine::Every>(
      1, [&](Progress&) { average = average.lerp(plain.weights(), 0.25); }));
  plain.fit(noisy(1));

  Job job(with_ema(6, ""));
  const double loss = job.fit(noisy(1), noisy(0, 0)).metrics.at("val_loss");
  EXPECT_TRUE(is_close(job.weights(), average, 1e-6));
  EXPECT_EQ(job.trainer.validate(job.loss(), noisy(0, 0)).at("val_loss"), loss);

  Job(with_ema(3, folder)).fit(noisy(1), noisy(0, 0));
  Job resumed(with_ema(6, folder));
  resumed.fit(noisy(1), noisy(0, 0));
  EXPECT_TRUE(resumed.weights().equal(job.weights()));
}

struct StepCounter : shardine::Callback {
  void on_step(Progress& /*progress*/) override { ++steps; }
  shardine::State state() override { return {{"steps", steps}}; }
  int64_t steps = 0;
};
struct OtherCounter : StepCounter {};

TEST_F(OpenTrainer, AResumeTakesNewCallbacksAndReportsWhatItOverrides) {
  Job({.steps = 3, .folder = folder, .callbacks = {std::make_shared<StepCounter>()}}).fit(noisy(1));
  const auto added = std::make_shared<OtherCounter>();
  const auto kept = std::make_shared<StepCounter>();
  const Warnings warnings;
  Job({.steps = 5, .folder = folder, .callbacks = {added, kept}}, 0.5).fit(noisy(1));
  EXPECT_EQ(added->steps, 2);
  EXPECT_EQ(kept->steps, 5);
  EXPECT_EQ(has(warnings.text, "OtherCounter, which starts anew"), world().rank() == 0);
  EXPECT_EQ(has(warnings.text, "saved lr of 0.05, where the program has 0.5"), world().rank() == 0);
  EXPECT_FALSE(has(warnings.text, "momentum"));
}

TEST_F(OpenTrainer, ACheckpointWithoutFrozenWeightsResumesOnlyOnTheSame) {
  const auto options = [&](int64_t steps) {
    return TrainerOptions{.steps = steps, .folder = folder, .save_frozen = false};
  };
  weights_after(options(3), noisy(1));
  const Job other(options(6), 0.05, 1);
  const auto path = folder / "checkpoints/step-3";
  EXPECT_TRUE(throws_with([&] { shardine::load(path, {{"model", other.trainer.model()}}); },
                          {"it lacks 'first.weight'"}));
  shardine::load(path, {{"model", shardine::without_frozen(other.trainer.model())}});
  EXPECT_TRUE(throws_with([&] { Job(options(6), 0.05, 1).fit(noisy(1)); }, {"frozen weights"}));
  Job permuted(options(6));
  const at::Tensor frozen = permuted.trainer.model().parameters()[0].local().detach();
  frozen.copy_(frozen.flip(1));
  EXPECT_TRUE(throws_with([&] { permuted.fit(noisy(1)); }, {"frozen weights"}));
  EXPECT_TRUE(weights_after(options(6), noisy(1)).equal(weights_after({.steps = 6}, noisy(1))));

  Job thawed(options(8));
  thawed.trainer.add_callback(std::make_shared<shardine::Every>(1, [](Progress& progress) {
    progress.model->parameters()[0].local().set_requires_grad(true);
  }));
  thawed.fit(noisy(1));
  shardine::load(folder / "checkpoints/step-8", {{"model", other.trainer.model()}});
  EXPECT_TRUE(other.weights().equal(thawed.weights()));
}

TEST_F(OpenTrainer, AnExportFiltersRenamesAndCasts) {
  const auto model = sharded(mlp);
  const auto rename = [](const std::string& name) {
    return name.starts_with("head.") ? std::optional(name.substr(5)) : std::nullopt;
  };
  shardine::export_model(model, folder);
  shardine::export_model(model, folder,
                         {.rename = rename, .dtype = at::kBFloat16, .file_stem = "head"});
  const nn::Linear head(7, 5);
  shardine::load_pretrained(head, folder / "head.safetensors");
  EXPECT_TRUE(head->weight.equal(model.parameters()[4].whole().to(at::kBFloat16).to(at::kFloat)));
  EXPECT_TRUE(std::filesystem::exists(folder / "model.safetensors"));
  EXPECT_TRUE(throws_with(
      [&] { shardine::export_model(model, folder, {.rename = [](auto&&) { return "x"; }}); },
      {"two tensors"}));
}

}  // namespace
}  // namespace open_trainer
