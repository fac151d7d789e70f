#include "checkpoint/format/crc.h"
#include "file_faults.h"
#include "folder.h"
#include "reference.h"

#include <regex>

namespace {

using Checkpoint = InFolder;

/// A tie, a scalar, buffers that differ by rank, and random numbers.
Net::Forward with_everything(Net& net) {
  auto first = net.add_unit("first", nn::Linear(5, 5));
  auto norm = net.add("norm", nn::BatchNorm1d(5));
  auto tied = net.register_parameter("tied", first->parameters()[0]);
  auto gain = net.register_parameter("gain", torch::tensor(0.7));
  return [=](const at::Tensor& x, int /*rank*/) mutable {
    return at::dropout(norm(first(x)), 0.3, /*train=*/true).matmul(tied) * gain;
  };
}

struct Job {
  explicit Job(const shardine::ShardOptions& options = {})
      : model(sharded(with_everything, options)) {}

  shardine::State state() {
    return {{"model", model},   {"optimizer", optimizer}, {"schedule", schedule},
            {"scaler", scaler}, {"step", step},           {"losses", losses}};
  }
  void train(int steps) {
    for (const int end = step + steps; step < end; ++step) {
      const at::Tensor loss = model(batch_of(step, world().rank()), 0).sub(1).square().mean();
      scaler.scale(loss).backward();
      scaler.step(optimizer);
      scaler.update();
      optimizer.zero_grad();
      schedule.step();
      losses.push_back(loss.item<double>());
    }
  }
  [[nodiscard]] at::Tensor weights() const {
    std::vector<at::Tensor> all;
    for (const auto& [name, shard] : model.state_dict()) {
      all.push_back(shard.whole().flatten().to(at::kDouble));
    }
    return at::cat(all);
  }

  shardine::Sharded<Net> model;
  shardine::optim::NAdam optimizer{model.parameters(), {.lr = 0.05}};
  shardine::optim::Schedule schedule{optimizer, shardine::optim::cosine(9)};
  shardine::GradScaler scaler{{.growth_interval = 3}};
  int step = 0;
  std::vector<double> losses;
};

TEST(Crc, HasTheCheckValueOfItsStandardWithAndWithoutTheInstruction) {
  using shardine::detail::crc32c;
  EXPECT_EQ(crc32c("123456789"), 0xe3069283);
  EXPECT_EQ(crc32c("456789", crc32c("123")), 0xe3069283);
  EXPECT_EQ(shardine::detail::portable_crc32c("123456789"), 0xe3069283);
}

TEST_F(Checkpoint, ResumesOnTheSameBitsUnderAnotherStrategy) {
  Job unbroken;
  unbroken.train(2);
  const shardine::Saving saving = shardine::async_save(folder / "step-2", unbroken.state());
  unbroken.train(3);
  saving.wait();

  Job resumed({.strategy = sums_in_order(at::kCPU) ? shardine::Strategy::kDdp
                                                   : shardine::Strategy::kZero2});
  shardine::load(shardine::latest_checkpoint(folder).value_or(""), resumed.state());
  resumed.train(3);
  EXPECT_EQ(resumed.losses, unbroken.losses);
  // Replicas have rank 0's running statistics.
  EXPECT_TRUE(world().broadcast(resumed.weights()).equal(world().broadcast(unbroken.weights())));
  EXPECT_EQ(resumed.scaler.get_scale(), 2 * 65536);
}

TEST_F(Checkpoint, HoldsTheUsersValuesAndRefusesThoseThatDoNotFit) {
  const shardine::SaveOptions together{.group = world()};
  shardine::save(folder,
                 {{"name", "é"},
                  {"rank", world().rank()},
                  {"best", INFINITY},
                  {"big", 1000},
                  {"flag", true},
                  {"mean", at::ones(2)}},
                 together);
  std::string name;
  size_t rank = 9;
  float best = 0;
  bool flag = false;
  int8_t small = 0;
  const at::Tensor mean = at::zeros(2);
  const auto load = [&](const shardine::State& state) {
    shardine::load(folder, state, {.group = world()});
  };
  EXPECT_TRUE(throws_with([&] { load({{"mean", mean}, {"big", small}}); }, {"'big'", "hold 1000"}));
  EXPECT_TRUE(
      throws_with([&] { load({{"mean", mean}, {"name", rank}}); }, {"'name'", "cannot hold"}));
  EXPECT_TRUE(throws_with([&] { load({{"mean", mean}, {"big", 5}}); }, {"constant"}));
  EXPECT_TRUE(mean.equal(at::zeros(2)));
  load({{"name", name}, {"rank", rank}, {"best", best}, {"flag", flag}, {"mean", mean}});
  EXPECT_EQ(std::tuple(name, rank, best, flag), std::tuple("é", world().rank(), INFINITY, true));
  EXPECT_TRUE(mean.equal(at::ones(2)));
  EXPECT_TRUE(
      throws_with([&] { shardine::save(folder, {{"text", "\xff"}}, together); }, {"UTF-8"}));
}

TEST_F(Checkpoint, ExportsAndLoadsIntoModelsOnTheMetaDevice) {
  const auto linear = [](at::Device device) {
    return [=](Net& net) -> Net::Forward {
      auto weight = net.register_parameter("weight", at::randn({7, 5}, device));
      auto shift = net.register_buffer("shift", at::randn({7}, device));
      return [=](const at::Tensor& x, int) { return at::linear(x, weight, shift); };
    };
  };
  const auto source = sharded(linear(at::kCPU));
  const at::Tensor x = batch_of(0, 0);
  shardine::export_model(source, folder, {.max_file_bytes = 100});
  EXPECT_TRUE(std::filesystem::exists(folder / "model-00002-of-00002.safetensors"));
  EXPECT_TRUE(
      throws_with([&] { shardine::export_model(source.module(), folder); }, {"model itself"}));

  const auto model = sharded(linear(at::kMeta));
  EXPECT_TRUE(throws_with([&] { model(x, 0); }, {"meta"}));
  shardine::load_pretrained(model, folder);
  const auto plain = unsharded(linear(at::kMeta));
  shardine::load_pretrained(plain, folder);
  EXPECT_TRUE(model(x, 0).equal(source(x, 0)));
  EXPECT_TRUE(plain->forward(x, 0).equal(source(x, 0)));
  plain_loop(sharded_trainee(model));
  plain_loop(reference_trainee(plain));
  expect_same_weights(sharded_trainee(model), reference_trainee(plain));
}

/// Runs `action` with each file operation of one rank failing in turn, and `check` after each.
void fail_each_operation(const FileFaults& faults, int victim, const std::function<void()>& action,
                         const std::function<void(bool has_thrown)>& check) {
  for (int failing = 0, count = 1; failing < count && !testing::Test::HasFailure(); ++failing) {
    SCOPED_TRACE(c10::str("operation ", failing, " of rank ", victim));
    if (world().rank() == victim) {
      file_faults() = faults;
      file_faults().failing = failing;
    }
    const bool has_thrown = throws_with(action, {"No space left"});
    const auto done = static_cast<int64_t>(std::exchange(file_faults(), {}).log.size());
    const at::Tensor sums = world().sum(torch::tensor({int64_t{has_thrown}, done}));
    EXPECT_EQ(sums[0].item<int>(), has_thrown ? world().size() : 0);
    EXPECT_TRUE(has_thrown || failing > 0);
    count = sums[1].item<int>() + 1;
    check(has_thrown);
  }
}

TEST_F(Checkpoint, SurvivesTheFailureOfEachFileOperation) {
  if (world().size() != 2) {
    GTEST_SKIP() << "two ranks are the first and another";
  }
  const auto model = sharded(mlp);
  int version = 0;
  const shardine::State state{{"model", model}, {"version", version}};
  const auto fill = [&](int value) {
    version = value;
    for (const shardine::Shard& shard : model.parameters()) {
      shard.local().variable_data().fill_(value);
    }
  };
  const auto is_consistent = [&] {
    return std::ranges::all_of(model.parameters(), [&](const shardine::Shard& shard) {
      return shard.local().eq(version).all().item<bool>();
    });
  };
  const auto save = [&](int value) {
    fill(value);
    shardine::save(folder / "ckpt", state);
  };
  save(1);
  for (const int flags : {0, 1, 2, 3, 4, 5}) {
    const FileFaults faults{.mark = folder, .is_for_good = flags % 2, .is_bucket = flags / 2 % 2};
    fail_each_operation(
        faults, flags / 4, [&] { save(2); },
        [&](bool has_thrown) {
          fill(0);
          shardine::load(folder / "ckpt", state);
          EXPECT_TRUE(is_consistent() && (version == 2 || (version == 1 && has_thrown)));
          save(1);
          EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder), {}), 1);
        });
  }
  for (const int victim : {0, 1}) {
    fill(0);
    fail_each_operation(
        {.mark = folder}, victim, [&] { shardine::load(folder / "ckpt", state); },
        [&](bool has_thrown) {
          EXPECT_TRUE(is_consistent() && version == (has_thrown ? 0 : 1));
          fill(0);
        });
  }
}

TEST_F(Checkpoint, SyncsAllOfTheNewOneBeforeItRemovesTheOld) {
  for (const int is_bucket : {0, 1}) {
    shardine::save(folder / "ckpt", {{"step", 1}}, {.group = world()});
    file_faults() = {.mark = folder, .is_bucket = is_bucket};
    shardine::save(folder / "ckpt", {{"step", 2}}, {.group = world()});
    std::string log = std::exchange(file_faults(), {}).log;
    std::erase_if(log, [](char letter) { return letter == 'o' || letter == 'r'; });
    // The note and the staging folder; its own file, the manifest and the folder; the mark and the
    // folder. Only then is anything renamed or removed.
    const char* first = "cwmsccw+scwsscs+cw[nu].*";
    EXPECT_TRUE(std::regex_match(log, std::regex(world().rank() == 0 ? first : "cw*s"))) << log;
  }
}

// A forked child has lost its parent's threads, and LeakSanitizer would report their memory.
bool is_forked = false;
// NOLINTNEXTLINE(*-reserved-identifier,*-identifier-naming,*-dcl*): the sanitizer's name for it
extern "C" int __lsan_is_turned_off() { return is_forked ? 1 : 0; }

TEST_F(Checkpoint, AFailedSaveThatNobodyWaitedForSetsTheExitStatus) {
  if (world().size() != 1) {
    GTEST_SKIP() << "it forks";
  }
  const auto exit_after_saving = [](const std::filesystem::path& path) {
    is_forked = true;
    static const shardine::Saving* const left =
        new shardine::Saving(shardine::async_save(path, {{"step", 1}}));
    std::exit(left != nullptr ? 0 : 2);
  };
  EXPECT_EXIT(exit_after_saving(folder / "ckpt"), testing::ExitedWithCode(0), "");
  EXPECT_TRUE(shardine::latest_checkpoint(folder).has_value());
  EXPECT_EXIT(exit_after_saving(folder), testing::ExitedWithCode(1), "asynchronous save failed");
}

// tests/python/checkpoint/test_exchange.py runs this.
TEST(Interchange, DISABLED_TakesOneStepFromPythonsCheckpoint) {
  const nn::Sequential net(shardine::unit(nn::Linear(5, 7)), nn::BatchNorm1d(7), nn::Linear(7, 2));
  const auto model = shardine::shard(net, world());
  shardine::optim::AdamW optimizer(model.parameters());
  shardine::GradScaler scaler;
  int step = 0;
  const shardine::State state{
      {"model", model}, {"optimizer", optimizer}, {"scaler", scaler}, {"step", step}};
  const char* path = std::getenv("SHARDINE_TEST_CHECKPOINT");
  ASSERT_NE(path, nullptr);
  shardine::load(path, state);
  const at::Tensor x = at::arange(15, at::kFloat).view({3, 5}).add(step++).sin();
  scaler.scale(model(x).sub(1).square().mean()).backward();
  model.parameters()[1].local().mutable_grad().reset();
  ASSERT_TRUE(scaler.step(optimizer));
  scaler.update();
  shardine::save(path, state);
}

}  // namespace
