// The Trainer's errors. Each test provokes one, and then does what its message says.

#include "folder.h"
#include "reference.h"

#include <fstream>

namespace trainer_remedies_test {
namespace {

namespace optim = shardine::optim;
using at::Tensor;
using shardine::Batch;
using shardine::Loader;
using shardine::Step;

class TrainerRemedies : public InFolder {
 protected:
  void SetUp() override {
    InFolder::SetUp();
    if (world().size() > 2) {
      GTEST_SKIP() << "more ranks only take longer";
    }
  }
};

struct Samples {
  [[nodiscard]] size_t size() const { return rows.size(0); }
  [[nodiscard]] Batch get_batch(const std::vector<size_t>& indices) const {
    return {rows.index({torch::tensor(std::vector<int64_t>(indices.begin(), indices.end()))})};
  }

  Tensor rows;
};

/// An epoch of two batches.
Tensor rows_of(uint64_t seed = 0) {
  return at::randn({2L * world().size(), 5}, at::make_generator<at::CPUGeneratorImpl>(seed));
}

Loader<> loader_of(const Tensor& rows = rows_of(), const shardine::LoaderOptions& options = {}) {
  return {Samples{rows}, options};
}

Net::Forward linear(Net& net) {
  return [layer = net.add("layer", nn::Linear(5, 5))](const Tensor& x, int) mutable {
    return layer(x);
  };
}

struct Job {
  explicit Job(shardine::TrainerOptions options = {}, double lr = 0.1)
      : trainer(unsharded(linear), world(), quiet(std::move(options))),
        optimizer(trainer.parameters(), {.lr = lr}) {}

  static shardine::TrainerOptions quiet(shardine::TrainerOptions options) {
    options.progress = false;
    return options;
  }
  [[nodiscard]] Tensor squares(const Batch& batch) const {
    return trainer.model()(batch.data, 0).square();
  }
  template <typename Function>
  shardine::Progress fit_by(const Function& step) {
    return trainer.fit(optimizer, step, loader_of());
  }
  template <typename... Validation>
  shardine::Progress fit(const Loader<>& loader = loader_of(), const Validation&... validation) {
    const auto step = [&](const Batch& batch, Step&) { return squares(batch).mean(); };
    return trainer.fit(optimizer, step, loader, validation...);
  }
  [[nodiscard]] Tensor weight() const { return trainer.parameters()[0].whole(); }

  shardine::Trainer<Net> trainer;
  optim::SGD optimizer;
};

Tensor weight_after_an_epoch(const Loader<>& loader = loader_of()) {
  Job job;
  job.fit(loader);
  return job.weight();
}

TEST_F(TrainerRemedies, UseAnotherFolderForOtherData) {
  Job({.folder = folder / "old"}).fit();
  const auto expect_remedy = [&](const Loader<>& loader, const std::string& fault) {
    EXPECT_TRUE(throws_with([&] { Job({.folder = folder / "old"}).fit(loader); },
                            {fault, "Use another folder for other data"}));
    Job job({.folder = folder / fault});
    job.fit(loader);
    EXPECT_TRUE(is_close(job.weight(), weight_after_an_epoch(loader)));
  };
  expect_remedy(loader_of(rows_of(1)), "other samples, though as many");
  expect_remedy(loader_of(rows_of().repeat({2, 1})), "and this one has");
  expect_remedy(loader_of(rows_of(), {.seed = 1}), "by seed 1");
}

TEST_F(TrainerRemedies, MoveAnotherTableAwayOrUseAnotherFolder) {
  if (world().rank() == 0) {
    std::filesystem::create_directories(folder / "run");
    std::ofstream(folder / "run/metrics.csv") << "name,age\nAda,36\n";
  }
  EXPECT_TRUE(throws_with([&] { Job({.folder = folder / "run"}).fit(); },
                          {"it has no header with", "Move it, or use another folder"}));
  EXPECT_EQ(Job({.folder = folder / "other"}).fit().step, 2);
  if (world().rank() == 0) {
    std::filesystem::rename(folder / "run/metrics.csv", folder / "run/ages.csv");
  }
  EXPECT_EQ(Job({.folder = folder / "run"}).fit().step, 2);
  std::string header;
  std::getline(std::ifstream(folder / "run/metrics.csv"), header);
  EXPECT_EQ(header, "step,epoch,name,value");
}

TEST_F(TrainerRemedies, CorrectTheDataOrLowerTheRateOfAFitThatIsNotFinite) {
  Job job({.folder = folder / "data"});
  EXPECT_TRUE(throws_with([&] { job.fit(loader_of(rows_of() * NAN)); },
                          {"the loss is NaN", "Check the data"}));
  job.fit();
  EXPECT_TRUE(is_close(job.weight(), weight_after_an_epoch()));

  const Loader<> large = loader_of(rows_of() * 100);
  for (const int steps : {1, 2}) {
    const std::string_view fault = steps == 1 ? "is not finite after step 1" : "the loss is";
    const shardine::TrainerOptions options{.steps = steps,
                                           .folder = folder / std::to_string(steps)};
    EXPECT_TRUE(
        throws_with([&] { Job(options, 1e38).fit(large); }, {fault, "lower the learning rate"}));
    Job slower(options, 1e-5);
    EXPECT_EQ(slower.fit(large).step, steps);
    EXPECT_TRUE(slower.weight().isfinite().all().item<bool>());
  }
}

struct SetsRate : shardine::Callback {
  void on_start(shardine::Progress& /*progress*/) override { optimizer->set_lr(0, 0); }
  optim::SGD* optimizer = nullptr;
};

TEST_F(TrainerRemedies, LowerTheRateOfAResumedFitInACallback) {
  Job({.steps = 1, .folder = folder}, 100).fit();
  EXPECT_TRUE(throws_with([&] { Job({.steps = 40, .folder = folder}, 0).fit(); }, {"set_lr"}));
  const auto callback = std::make_shared<SetsRate>();
  Job job({.steps = 40, .folder = folder, .callbacks = {callback}});
  callback->optimizer = &job.optimizer;
  EXPECT_EQ(job.fit().step, 40);
}

TEST_F(TrainerRemedies, GiveAPlateauALoaderAndAMetricThatIsLogged) {
  const auto options = [](const std::string& monitored) -> shardine::TrainerOptions {
    return {.epochs = 3,
            .plateau = optim::Plateau{.factor = 0.5, .patience = 0, .threshold = 0.999},
            .monitor = {monitored}};
  };
  Job job(options("val_score"));
  EXPECT_TRUE(throws_with([&] { job.fit(); }, {"a plateau needs a loader for validation"}));
  EXPECT_TRUE(throws_with([&] { job.fit(loader_of(), loader_of()); },
                          {"there is no metric 'val_score'", "only 'val_loss'", "or log it"}));
  EXPECT_EQ(Job(options("val_loss")).fit(loader_of(), loader_of()).metrics.at("lr"), 0.05);
  const auto logs = [&](const Batch& batch, Step& step) {
    step.log("score", 1.0);
    return job.squares(batch).mean();
  };
  EXPECT_EQ(job.trainer.fit(job.optimizer, logs, loader_of(), loader_of()).metrics.at("lr"), 0.05);
}

TEST_F(TrainerRemedies, TakeTheMeanAndLogItUnderAnotherName) {
  Job job;
  const auto fit = [&](const std::string& name, const Tensor& metric, bool takes_mean) {
    return job.fit_by([&](const Batch& batch, Step& step) {
      step.log(name, metric);
      return takes_mean ? job.squares(batch).mean() : job.squares(batch);
    });
  };
  const Tensor pair = torch::tensor({1.0, 3.0});
  EXPECT_TRUE(throws_with([&] { fit("own", pair.mean(), false); },
                          {"'loss' must be one number", "Take its mean"}));
  EXPECT_TRUE(throws_with([&] { fit("own", pair, true); }, {"'own' must be one number"}));
  EXPECT_TRUE(throws_with([&] { fit("loss", pair.mean(), true); },
                          {"the Trainer's name for the loss", "under another name"}));
  EXPECT_EQ(fit("own", pair.mean(), true).metrics.at("own"), 2);
  EXPECT_TRUE(is_close(job.weight(), weight_after_an_epoch()));
}

TEST_F(TrainerRemedies, FollowOneFormOfStepAndPassEveryOptimizer) {
  Job job;
  const auto manual = [&](const Batch& batch, Step& step) {
    step.backward(job.squares(batch).mean());
    step.step(job.optimizer);
  };
  const auto mixed = [&](const Batch& batch, Step& step) {
    manual(batch, step);
    return job.squares(batch).mean();
  };
  const auto only_in_training = [&](const Batch& batch, Step& step) {
    if (step.is_training()) {
      manual(batch, step);
    }
    step.log("one", 1.0);
  };
  optim::SGD other(job.trainer.parameters());
  EXPECT_TRUE(throws_with([&] { Job({.accumulate = 2}).fit_by(manual); },
                          {"a manual step decides when to step", "Leave it out"}));
  EXPECT_TRUE(throws_with([&] { job.fit_by(mixed); }, {"a step function that returns nothing"}));
  EXPECT_TRUE(throws_with([&] { job.trainer.validate(manual, loader_of()); },
                          {"only while Step::is_training()"}));
  EXPECT_TRUE(throws_with([&] { job.trainer.fit(other, manual, loader_of()); },
                          {"was not given to fit", "Pass all of them"}));
  const shardine::Progress progress =
      job.trainer.fit({other, job.optimizer}, only_in_training, loader_of(), loader_of());
  EXPECT_EQ(progress.metrics.at("val_one"), 1);
  EXPECT_TRUE(is_close(job.weight(), weight_after_an_epoch()));
}

TEST_F(TrainerRemedies, PassValidOptionsAndTheSameOnEveryRank) {
  const int rank = world().rank();
  EXPECT_TRUE(throws_with([] { Job({.steps = 0}); }, {"steps must be at least 1"}));
  EXPECT_TRUE(throws_with([] { Job({.max_grad_norm = -1}); }, {"must not be negative"}));
  Job job({.steps = 2, .max_grad_norm = 1e9});
  if (world().size() > 1) {
    EXPECT_TRUE(throws_with([&] { Job({.steps = 2 + rank}); },
                            {"options differ: rank 0 has", "Pass the same on every rank"}));
    EXPECT_TRUE(throws_with([&] { job.fit(loader_of(rows_of(), {.batch_size = 1 + rank})); },
                            {"loaders differ: rank 0 has", "Pass the same on every rank"}));
  }
  job.fit();
  EXPECT_TRUE(is_close(job.weight(), weight_after_an_epoch()));
}

TEST_F(TrainerRemedies, PredictARowForEachSampleAndPadThem) {
  Job job;
  int64_t width = 0;
  const auto mean = [](const Batch& batch) { return batch.data.mean(0); };
  const auto ragged = [&](const Batch& batch) { return batch.data.slice(1, 0, 1 + (width++ % 2)); };
  const auto padded = [&](const Batch& batch) {
    const Tensor rows = ragged(batch);
    return at::constant_pad_nd(rows, {0, 2 - rows.size(1)});
  };
  EXPECT_TRUE(throws_with([&] { job.trainer.predict(mean, loader_of()); },
                          {"gave shape [5]", "Return a row for each"}));
  EXPECT_TRUE(throws_with([&] { job.trainer.predict(ragged, loader_of()); },
                          {"rows of different shapes", "Pad them"}));
  const Tensor expected = rows_of().slice(1, 0, 2);
  expected.slice(0, 0, world().size()).select(1, 1).zero_();
  EXPECT_TRUE(job.trainer.predict(padded, loader_of()).equal(expected));
}

TEST_F(TrainerRemedies, UseMoreDataOrASmallerBatchOrContext) {
  Job job;
  const auto steps = [&](const Tensor& rows, int64_t batch_size, bool drop_last) {
    return job.fit(loader_of(rows, {.batch_size = batch_size, .drop_last = drop_last})).step;
  };
  EXPECT_TRUE(throws_with([&] { steps(at::ones({0, 5}), 3, false); }, {"the dataset is empty"}));
  EXPECT_TRUE(throws_with([&] { steps(rows_of(), 3, true); },
                          {"drop_last leaves nothing", "Turn it off, or lower batch_size"}));
  EXPECT_EQ(steps(rows_of(), 3, false), 1);
  EXPECT_EQ(steps(rows_of(), 2, true), 1);
  EXPECT_EQ(steps(rows_of().repeat({2, 1}), 3, true), 1);

  const auto targets = [](const Tensor& tokens, int64_t context) {
    return shardine::Tokens(tokens, {.context = context}).get_batch({0}).target[0];
  };
  EXPECT_TRUE(throws_with([&] { targets(at::arange(4), 4); }, {"4 tokens are too few"}));
  EXPECT_TRUE(targets(at::arange(4), 3).equal(at::arange(1, 4)));
  EXPECT_TRUE(targets(at::arange(5), 4).equal(at::arange(1, 5)));
  const Tensor table = at::arange(4).view({2, 2});
  EXPECT_TRUE(throws_with([&] { targets(table, 3); }, {"tokens must be a 1-D tensor"}));
  EXPECT_TRUE(targets(table.flatten(), 3).equal(at::arange(1, 4)));
}

TEST_F(TrainerRemedies, MapTokensInCOrderWithTheirDtypeAndTheLengthOfTheHeader) {
  const auto path = folder / std::to_string(world().rank());
  std::filesystem::create_directories(folder);
  std::ofstream(path) << std::string("HD\x07\0\x08\0", 6);
  const auto map = [&](at::ScalarType dtype, int64_t header) {
    return shardine::map_tokens(path, dtype, header);
  };
  EXPECT_TRUE(throws_with([&] { map(at::kHalf, 2); }, {"a token file holds integers"}));
  EXPECT_TRUE(throws_with([&] { map(at::kInt, 0); }, {"which are not a header of 0"}));
  EXPECT_TRUE(throws_with([&] { map(at::kShort, 8); }, {"which are not a header of 8"}));
  EXPECT_TRUE(map(at::kShort, 2).equal(torch::tensor({7, 8}, at::kShort)));

  const auto map_numpy = [&](const std::string& is_fortran, const std::string& values) {
    std::string dict = "{'descr': '|u1', 'fortran_order': " + is_fortran + ", 'shape': (2, 2), }";
    dict.resize(118, ' ');
    std::ofstream(path) << std::string("\x93NUMPY\x01\0\x76\0", 10) << dict << values;
    return map(at::kByte, 0);
  };
  EXPECT_TRUE(throws_with([&] { map_numpy("True", "\1\3\2\4"); }, {"Save it in C order"}));
  EXPECT_TRUE(map_numpy("False", "\1\2\3\4").equal(at::arange(1, 5, at::kByte)));
}

}  // namespace
}  // namespace trainer_remedies_test
