#include "accelerator/accelerator.h"
#include "folder.h"
#include "reference.h"
#include "train/log/journal.h"

#include <torch/data/datasets/base.h>
#include <torch/data/datasets/map.h>
#include <torch/data/transforms/stack.h>

#include <csignal>
#include <fstream>
#include <numeric>

namespace {

using shardine::Batch;
using shardine::Loader;
using shardine::Step;
using shardine::TrainerOptions;
using Training = InFolder;

/// Sample i is row i of `rows`, and its target is i.
struct Rows : torch::data::datasets::Dataset<Rows> {
  explicit Rows(int64_t count)
      : rows(at::randn({count, 5}, at::make_generator<at::CPUGeneratorImpl>(1))) {}
  torch::data::Example<> get(size_t index) override {
    return {rows[static_cast<int64_t>(index)], torch::tensor(static_cast<int64_t>(index))};
  }
  [[nodiscard]] std::optional<size_t> size() const override { return rows.size(0); }

  at::Tensor rows;
};

shardine::Trainer<Net> trainer_of(TrainerOptions options, const Build& build = mlp) {
  torch::manual_seed(0);
  options.progress = false;
  shardine::Trainer trainer(Net::make(build), world(), std::move(options));
  torch::manual_seed(1 + world().rank());
  return trainer;
}

auto squares(const shardine::Sharded<Net>& model) {
  return [model](const Batch& batch, Step&) {
    return model(batch.data, 0).to(at::kFloat).square().mean();
  };
}

at::Tensor flat(const std::vector<shardine::Shard>& shards) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(shards.size());
  for (const shardine::Shard& shard : shards) {
    tensors.push_back(shard.whole().flatten().cpu());
  }
  return at::cat(tensors);
}

std::string text_in(const std::filesystem::path& path) {
  return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

TEST(Data, AnEpochHasEachSampleOnceInAnOrderOfItsOwnOnAnyNumberOfRanks) {
  const auto order = [](int64_t samples, int ranks, int64_t epoch, uint64_t seed = 0) {
    const shardine::Split split(samples, ranks, {.batch_size = 3, .seed = seed});
    std::vector<size_t> all;
    for (int64_t taken = 0; taken < split.epoch_size(); taken += split.stride()) {
      for (int rank = 0; rank < ranks; ++rank) {
        std::ranges::copy(split.indices(epoch, taken, rank), std::back_inserter(all));
      }
    }
    return all;
  };
  for (const int64_t samples : {1, 2, 16, 17, 257}) {
    std::vector<size_t> each(samples);
    std::iota(each.begin(), each.end(), 0);
    EXPECT_TRUE(std::ranges::is_permutation(order(samples, 4, 0), each));
    EXPECT_EQ(order(samples, 4, 5), order(samples, 3, 5));
  }
  EXPECT_NE(order(50, 2, 0), order(50, 2, 1));
  EXPECT_NE(order(50, 2, 0), order(50, 2, 0, 1));
  EXPECT_EQ(shardine::Split(50, 2, {.batch_size = 4, .drop_last = true}).epoch_size(), 48);
  EXPECT_TRUE(throws_with([] { shardine::Split(5, 2, {.batch_size = 4, .drop_last = true}); },
                          {"leaves nothing"}));
}

TEST_F(Training, ReadsWindowsOfATokenFile) {
  const auto path = folder / ("tokens é " + std::to_string(world().rank()));
  std::filesystem::create_directories(folder);
  const std::vector<uint16_t> words{7, 0, 1, 2, 3, 60000, 5, 6};
  std::ofstream(path).write(reinterpret_cast<const char*>(words.data()), 16);
  const shardine::Tokens tokens(shardine::map_tokens(path, at::kUInt16, 2), {.context = 3});
  ASSERT_EQ(tokens.size(), 2);
  EXPECT_TRUE(tokens.get_batch({1, 0}).data.equal(torch::tensor({{3, 60000, 5}, {0, 1, 2}})));
  EXPECT_TRUE(tokens.get_batch({1}).target.equal(torch::tensor({{60000, 5, 6}})));
  std::ofstream(path, std::ios::app) << 'x';
  EXPECT_TRUE(
      throws_with([&] { return shardine::map_tokens(path, at::kUInt16); }, {"has 17 bytes"}));
  EXPECT_TRUE(throws_with([&] { return shardine::map_tokens(folder / "no", at::kByte); },
                          {"No such file"}));
}

TEST_F(Training, ReadsANumPyFileOnlyAsItsOwnDtype) {
  const auto path = folder / ("tokens-" + std::to_string(world().rank()) + ".npy");
  std::filesystem::create_directories(folder);
  std::string dict = "{'descr': '<i4', 'fortran_order': False, 'shape': (2,), }";
  dict.resize(118, ' ');
  std::ofstream(path) << std::string("\x93NUMPY\x01\0\x76\0", 10) << dict
                      << std::string("\x07\0\0\0\0\0\x01\0", 8);
  for (const int64_t header : {0, 128}) {
    EXPECT_TRUE(
        shardine::map_tokens(path, at::kInt, header).equal(torch::tensor({7, 65536}, at::kInt)));
    EXPECT_TRUE(throws_with([&] { return shardine::map_tokens(path, at::kUInt16, header); },
                            {"dtype '<i4'"}));
  }
  EXPECT_TRUE(throws_with([&] { return shardine::map_tokens(path, at::kInt, 64); }, {"128"}));
}

// Sample i has i % 4 tokens, so batches and ranks count differently, and some count nothing.
TEST(Trainer, AveragesOverAllTokensOfUnevenBatchesWithClippingAndASchedule) {
  const auto token_loss = [](const at::Tensor& output, const at::Tensor& index) {
    const at::Tensor mask = at::arange(5).lt(index.remainder(4).unsqueeze(1));
    return shardine::SummedLoss{(output.square() * mask).sum(), mask.sum().item<double>()};
  };
  const Rows data((4 * world().size()) + 2);
  const auto reference = unsharded(mlp);
  torch::optim::SGD plain(reference->parameters(), 0.5);
  for (int step = 0; step < 4; ++step) {
    const int64_t each = 3L * world().size();
    const at::Tensor indices =
        at::arange(data.rows.size(0)).slice(0, step % 2 * each, ((step % 2) + 1) * each);
    const auto [sum, count] =
        token_loss(reference->forward(data.rows.index({indices}), 0), indices);
    plain.zero_grad();
    (sum / count).backward();
    nn::utils::clip_grad_norm_(reference->parameters(), 0.15);
    plain.param_groups()[0].options().set_lr(0.5 * (step + 1) / 4);
    plain.step();
  }
  for (const auto strategy : {shardine::Strategy::kFull, shardine::Strategy::kZero1}) {
    auto trainer = trainer_of({.epochs = 2,
                               .shard = {.strategy = strategy},
                               .accumulate = 3,
                               .max_grad_norm = 0.15,
                               .schedule = shardine::optim::warmup(4)});
    shardine::optim::SGD optimizer(trainer.parameters(), {.lr = 0.5});
    const auto step = [&](const Batch& batch, Step&) {
      return token_loss(trainer.model()(batch.data, 0), batch.target);
    };
    const shardine::Progress progress =
        trainer.fit(optimizer, step, Loader(data, {.shuffle = false}));
    EXPECT_EQ(std::pair(progress.step, progress.epoch), std::pair(4L, 2L));
    EXPECT_TRUE(
        is_close(flat(trainer.parameters()), flat(reference_trainee(reference).parameters)));
    EXPECT_EQ(optimizer.lr(0), 0.5);
  }
}

TEST(Trainer, StepsInBackwardAndSharesOneBackwardAmongOptimizers) {
  const auto trained = [](bool in_backward, bool is_split) {
    auto trainer = trainer_of({.epochs = 2, .accumulate = 3, .one_backward = true});
    std::vector<shardine::Shard> first = trainer.parameters();
    const std::vector<shardine::Shard> second(first.begin() + 2, first.end());
    first.erase(is_split ? first.begin() + 2 : first.end(), first.end());
    shardine::optim::SGD one(first, {.lr = 0.5, .step_in_backward = in_backward});
    shardine::optim::SGD other(second, {.lr = 0.5});
    trainer.fit(is_split ? shardine::Optimizers(one, other) : shardine::Optimizers(one),
                squares(trainer.model()), Loader(Rows((4 * world().size()) + 1), {}));
    return flat(trainer.parameters());
  };
  const at::Tensor usual = trained(false, false);
  EXPECT_TRUE(is_close(trained(true, false), usual));
  EXPECT_TRUE(is_close(trained(true, true), usual));
}

TEST_F(Training, ResumesSmallStateAndMatrixRulesOnTheSameBits) {
  const auto trained = [&](int64_t steps, const char* name) {
    auto trainer = trainer_of({.steps = steps, .one_backward = true, .folder = folder / name},
                              [](Net& net) -> Net::Forward {
                                auto first = net.add_unit("first", nn::Linear(5, 20));
                                auto second = net.add_unit("second", nn::Linear(20, 20));
                                auto head = net.add("head", nn::Linear(20, 5));
                                return [=](const at::Tensor& x, int /*rank*/) mutable {
                                  return head(second(first(x)));
                                };
                              });
    std::map<bool, std::vector<shardine::Shard>> by_kind;
    for (const shardine::Shard& shard : trainer.parameters()) {
      by_kind[shard.shape() == at::IntArrayRef{20, 20}].push_back(shard);
    }
    shardine::optim::Muon muon(by_kind[true],
                               {.adjust_lr_fn = shardine::optim::rules::AdjustLr::kMatchRmsAdamW,
                                .state_dtype = at::kChar});
    shardine::optim::Adafactor rest(by_kind[false]);
    trainer.fit({muon, rest}, squares(trainer.model()), Loader(Rows(16), {}));
    return flat(trainer.parameters());
  };
  const at::Tensor halfway = trained(2, "resumed");
  const at::Tensor whole = trained(4, "whole");
  EXPECT_TRUE(trained(4, "resumed").equal(whole));
  EXPECT_FALSE(halfway.equal(whole));
}

TEST(Trainer, ValidatesAndPredictsEachSampleOnce) {
  const Rows data((2 * world().size()) + 1);
  const auto net = [] {
    torch::manual_seed(0);
    return nn::Sequential(shardine::unit(nn::Linear(5, 3)), nn::Dropout(0.5));
  };
  const at::Tensor expected =
      net()->ptr(0)->as<shardine::Unit<nn::Linear>>()->forward(data.rows).detach();
  shardine::Trainer trainer(net(), world());
  const Loader loader(Rows(data).map(torch::data::transforms::Stack<>()),
                      {.batch_size = 2, .drop_last = true});
  EXPECT_TRUE(is_close(trainer.predict(loader), expected));
  const auto loss = [](const at::Tensor& output, const at::Tensor&) { return output.mean(); };
  EXPECT_NEAR(trainer.validate(loss, loader).at("val_loss"), expected.mean().item<double>(), 1e-6);
  const auto count = [](const Batch& batch, Step& step) {
    step.log("index", batch.target.to(at::kDouble).mean());
  };
  EXPECT_EQ(trainer.validate(count, loader), (shardine::Metrics{{"val_index", world().size()}}));
  EXPECT_TRUE(trainer.model().module().is_training());
}

enum class Way : uint8_t { kOne, kTwo, kManual };

/// Two optimizers are over the same parameters, and a manual step goes twice through one graph.
void fit_in(Way way, shardine::Trainer<Net>& trainer) {
  const auto& model = trainer.model();
  shardine::optim::SGD first(trainer.parameters(), {.lr = 0.1, .momentum = 0.9});
  shardine::optim::SGD second(trainer.parameters(), {.lr = 0.05});
  const Loader loader(Rows(6L * world().size()), {.batch_size = 2, .shuffle = false});
  if (way == Way::kManual) {
    trainer.fit(
        first,
        [&](const Batch& batch, Step& step) {
          const at::Tensor output = model(batch.data, 0).to(at::kFloat);
          step.backward(output.square().mean(), /*retain_graph=*/true);
          step.backward(output.mean());
          EXPECT_TRUE(step.step(first));
          step.backward(squares(model)(batch, step));
          step.step(first);
        },
        loader);
  } else {
    trainer.fit(
        way == Way::kOne ? shardine::Optimizers(first) : shardine::Optimizers(first, second),
        squares(model), loader);
  }
}

/// The same in one process, on the batches of all ranks.
at::Tensor weights_by_hand(Way way) {
  const auto net = unsharded(mlp);
  torch::optim::SGD first(net->parameters(), torch::optim::SGDOptions(0.1).momentum(0.9));
  torch::optim::SGD second(net->parameters(), 0.05);
  for (const at::Tensor& x : Rows(6L * world().size()).rows.chunk(3)) {
    for (int turn = 0; turn < (way == Way::kOne ? 1 : 2); ++turn) {
      const at::Tensor output = net->forward(x, 0);
      net->zero_grad();
      (output.square().mean() + (way == Way::kManual && turn == 0 ? output.mean() : at::zeros({})))
          .backward();
      (way == Way::kTwo && turn == 1 ? second : first).step();
    }
  }
  return flat(reference_trainee(net).parameters);
}

TEST(Trainer, HasParityWithDdpInEachWayOfOptimizingAndEachPrecision) {
  using shardine::Precision;
  for (const Way way : {Way::kOne, Way::kTwo, Way::kManual}) {
    for (const Precision precision : {Precision::kAsBuilt, Precision::kFp16Mixed}) {
      std::vector<at::Tensor> weights;
      for (const auto strategy : {shardine::Strategy::kDdp, shardine::Strategy::kFull}) {
        auto trainer = trainer_of({.shard = {.strategy = strategy},
                                   .precision = precision,
                                   .scaler = {.init_scale = 1024}});
        fit_in(way, trainer);
        weights.push_back(flat(trainer.parameters()));
      }
      EXPECT_TRUE(weights[0].equal(weights[1]) || !sums_in_order(at::kCPU));
      EXPECT_TRUE(is_close(weights[0], weights[1], 1e-3));
      EXPECT_TRUE(is_close(weights[1], weights_by_hand(way),
                           precision == Precision::kAsBuilt ? 1e-6 : 1e-3));
      EXPECT_EQ(weights[1].allclose(weights_by_hand(way), 0, 1e-6),
                precision == Precision::kAsBuilt);
    }
  }
}

TEST(Parity, FindsEqualRunsEqualAndWhereAPlantedDifferenceStarts) {
  for (const bool is_planted : {false, true}) {
    int run = 0;
    const shardine::Parity parity = shardine::compare(
        world(), [] { return Net::make(mlp); },
        [&](const shardine::Sharded<Net>& model, const std::function<void()>& after_step) {
          shardine::optim::Adam optimizer(model.parameters());
          const bool is_first_run = run++ == 0;
          for (int step = 1; step <= 3; ++step) {
            model(at::randn({3, 5}), 0).square().mean().backward();
            optimizer.step();
            optimizer.zero_grad();
            if (is_planted && is_first_run && step == 2 && world().rank() == world().size() - 1) {
              model.parameters()[2].local().variable_data().add_(1e-3);
            }
            after_step();
          }
        });
    EXPECT_NEAR(parity.max_difference, is_planted ? 1e-3 : 0, is_planted ? 3e-4 : 1e-6);
    if (sums_in_order(at::kCPU)) {  // or else the last bits may differ from the first step on
      EXPECT_EQ(parity.equal, !is_planted) << parity;
      EXPECT_EQ(parity.first_step, is_planted ? std::optional(2) : std::nullopt);
      EXPECT_EQ(parity.first_parameter, is_planted ? "second.weight" : "");
    }
  }
}

Net::Forward with_dropout(Net& net) {
  return [inner = mlp(net), &net](const at::Tensor& x, int rank) {
    return inner(at::dropout(x, 0.2, net.is_training()), rank);
  };
}

TEST_F(Training, ResumesInMidEpochOnTheSameBitsAfterASignalOrAnError) {
  const auto fit = [&](const std::string& name, const std::function<void(int64_t)>& trouble) {
    auto trainer = trainer_of({.steps = 9,
                               .precision = shardine::Precision::kFp16Mixed,
                               .scaler = {.init_scale = 64, .growth_interval = 2},
                               .schedule = shardine::optim::cosine(9),
                               .plateau = shardine::optim::Plateau{.patience = 0, .threshold = 0.9},
                               .validate_every = 2,
                               .folder = folder / name,
                               .checkpoint_every = 3,
                               .log_every = 1,
                               .callbacks = {std::make_shared<shardine::Every>(
                                   1,
                                   [&](const shardine::Progress& progress) {
                                     if (world().rank() == world().size() - 1) {
                                       trouble(progress.step);
                                     }
                                   })}},
                              with_dropout);
    shardine::optim::Adam optimizer(trainer.parameters(), {.lr = 0.01});
    trainer.fit(optimizer, squares(trainer.model()),
                Loader(Rows((6 * world().size()) + 1), {.batch_size = 2}), Loader(Rows(3), {}));
    return flat(trainer.parameters());
  };
  const at::Tensor expected = fit("unbroken", [](int64_t) {});
  EXPECT_THROW(
      fit("broken", [](int64_t step) { ASSERT_TRUE(step != 2 || std::raise(SIGTERM) == 0); }),
      shardine::Interrupted);
  const auto fail = [](int64_t step) {
    EXPECT_GT(step, 2);
    if (step == 8) {
      throw std::runtime_error("the planted fault");
    }
  };
  EXPECT_TRUE(throws_with([&] { fit("broken", fail); }, {"the planted fault"}));
  EXPECT_TRUE(fit("broken", [](int64_t step) { EXPECT_GT(step, 6); }).equal(expected));
  EXPECT_EQ(text_in(folder / "broken/loss.svg"), text_in(folder / "unbroken/loss.svg"));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder / "broken/checkpoints"), {}),
            2);
}

TEST_F(Training, StopsEarlyKeepsTheBestAndWritesNamesAsText) {
  const std::vector<double> scores{3, 5, 4, 4.5, 9};
  for (const size_t expected_calls : {4, 1}) {  // run again, it only measures
    size_t calls = 0;
    auto trainer = trainer_of(
        {.epochs = 5,
         .monitor = {"val_score", true},
         .folder = folder,
         .callbacks = {std::make_shared<shardine::EarlyStopping>(
             shardine::EarlyStoppingOptions{.monitor = {"val_score", true}, .patience = 2})}});
    shardine::optim::SGD optimizer(trainer.parameters(), {.lr = 0.1});
    const Loader loader(Rows(world().size()), {});
    const auto step = [&](const Batch& batch, Step& own) {
      own.is_training() ? own.log("=loss,\"<b>\"", world().rank())
                        : own.log("score", scores[calls++]);
      return squares(trainer.model())(batch, own);
    };
    EXPECT_EQ(trainer.fit(optimizer, step, loader, loader).step, 4);
    EXPECT_EQ(calls, expected_calls);
  }
  int best = 0;
  shardine::load(folder / "best", {{"step", best}});
  EXPECT_EQ(best, 2);
  const std::string row =
      c10::str("\n1,1,\"'=loss,\"\"<b>\"\"\",", (world().size() - 1) / 2.0, "\n");
  EXPECT_NE(text_in(folder / "metrics.csv").find(row), std::string::npos);
  EXPECT_EQ(text_in(folder / "loss.svg").find("<b>"), std::string::npos);
}

TEST_F(Training, AMillionRowsGiveASmallPictureThatShowsASpike) {
  if (world().size() > 1) {
    GTEST_SKIP() << "only rank 0 logs";
  }
  const shardine::detail::FolderClaim claim(folder);
  std::ofstream table(folder / "metrics.csv");
  table << "step,epoch,name,value\n";
  for (int step = 1; step <= 1'000'000; ++step) {
    table << step << ",0,loss," << (step == 654'321 ? 60 : 2 + (step % 7)) << '\n';
  }
  table.close();
  shardine::detail::Journal(claim, 1'000'000).sync();
  const std::string picture = text_in(folder / "loss.svg");
  EXPECT_LT(picture.size(), 50'000);
  // Steps 0 to a million run from x = 70 to 690, and the highest value at y = 20.
  EXPECT_NE(picture.find(c10::str(' ', 70 + (620 * 0.654321), ",20 ")), std::string::npos);
}

TEST_F(Training, ALossOrWeightThatIsNotFiniteStopsAllRanksAndLeavesTheCheckpoints) {
  for (const bool is_only_gradient : {false, true}) {
    auto trainer = trainer_of({.steps = 5, .folder = folder, .checkpoint_every = 1, .keep = 1});
    shardine::optim::SGD optimizer(trainer.parameters(), {.lr = 0.1});
    int calls = is_only_gradient ? 2 : 0;
    const auto step = [&](const Batch& batch, Step& own) {
      const at::Tensor loss = squares(trainer.model())(batch, own);
      const at::Tensor spoilt = is_only_gradient ? (loss * 0).sqrt() : loss / 0;
      return ++calls == 3 && world().rank() == 0 ? spoilt : loss;
    };
    EXPECT_TRUE(throws_with([&] { trainer.fit(optimizer, step, Loader(Rows(99), {})); },
                            {is_only_gradient ? "is not finite after step 3"
                                              : "loss is infinite on rank 0 in step 3"}));
    EXPECT_EQ(flat(trainer.parameters()).isfinite().all().item<bool>(), !is_only_gradient);
    EXPECT_EQ(shardine::latest_checkpoint(folder / "checkpoints"), folder / "checkpoints/step-2");
  }
}

TEST(Trainer, RefusesBadOptionsOnEveryRank) {
  EXPECT_TRUE(throws_with([] { trainer_of({.accumulate = world().rank()}); },
                          {"accumulate must be at least 1"}));
  auto trainer = trainer_of({});
  shardine::optim::SGD optimizer(trainer.parameters(), {.lr = 0.1});
  const auto unreduced = [&](const Batch& batch, Step&) { return trainer.model()(batch.data, 0); };
  EXPECT_TRUE(throws_with([&] { trainer.fit(optimizer, unreduced, Loader(Rows(9), {})); },
                          {"must be one number"}));
  if (world().size() > 1) {
    EXPECT_TRUE(
        throws_with([&] { trainer.validate(unreduced, Loader(Rows(9 + world().rank()), {})); },
                    {"rank 0 has 9 samples where rank 1 has 10"}));
  }
}

TEST(Trainer, MovesNoStateAtSetUpAndFreesTheDeviceAtTeardown) {
  if (!accelerator().is_privateuseone()) {
    GTEST_SKIP() << "only the simulation counts bytes";
  }
  const int64_t bytes_before = simulated_counts().bytes_in_use;
  auto trainer = trainer_of({.steps = 2, .shard = {.device = accelerator()}});
  shardine::optim::Adam optimizer(trainer.parameters());
  const auto state_device = [&] { return optimizer.state_dict().state[0].at("exp_avg").device(); };
  for (const bool has_state : {false, true}) {
    bool is_first_step = true;
    trainer.fit(
        optimizer,
        [&](const Batch& batch, Step& step) {
          EXPECT_FALSE(batch.data.is_cpu() || trainer.parameters()[0].local().is_cpu());
          if (has_state) {
            EXPECT_EQ(state_device().is_cpu(), std::exchange(is_first_step, false));
          }
          return squares(trainer.model())(batch, step);
        },
        Loader(Rows(9), {}));
    EXPECT_TRUE(trainer.parameters()[0].local().is_cpu() && state_device().is_cpu());
    EXPECT_EQ(simulated_counts().bytes_in_use, bytes_before);
  }
  EXPECT_STREQ(simulated_take_races(), "");
}

TEST(Trainer, RefusesAMetricWithTheNameOfItsLoss) {
  auto trainer = trainer_of({});
  shardine::optim::SGD optimizer(trainer.parameters());
  const auto logs_loss = [&](const Batch& batch, Step& step) {
    step.log("loss", 1.0);
    return squares(trainer.model())(batch, step);
  };
  EXPECT_TRUE(throws_with([&] { trainer.fit(optimizer, logs_loss, Loader(Rows(4), {})); },
                          {"Trainer's name for the loss"}));
}

TEST_F(Training, ACheckpointKeepsTheGradientsThatAManualStepHasLeft) {
  const auto fit = [&](const std::string& name, int first, int last) {
    auto trainer = trainer_of({.steps = last, .folder = folder / name});
    shardine::optim::SGD optimizer(trainer.parameters(), {.lr = 0.1});
    trainer.fit(
        optimizer,
        [&](const Batch& batch, Step& step) {
          step.backward(squares(trainer.model())(batch, step));
          if (++first % 2 == 0) {
            step.step(optimizer);
          }
        },
        Loader(Rows(4L * world().size()), {.batch_size = 1}));
    return flat(trainer.parameters());
  };
  fit("broken", 0, 3);
  EXPECT_TRUE(fit("broken", 3, 4).equal(fit("unbroken", 0, 4)));
}

}  // namespace
