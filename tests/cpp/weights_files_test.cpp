#include "folder.h"
#include "reference.h"

namespace {

using WeightsFile = InFolder;

/// Only running statistics: a module as an old file, or another program, might describe it.
std::shared_ptr<nn::Module> statistics(const at::Tensor& mean, const at::Tensor& count = {}) {
  auto module = std::make_shared<nn::Module>();
  module->register_buffer("running_mean", mean);
  if (count.defined()) {
    module->register_buffer("num_batches_tracked", count);
  }
  return module;
}

TEST_F(WeightsFile, IsCastAndMayLackTheCountOfBatches) {
  const at::Tensor mean = at::arange(3.0, at::kFloat);
  const auto load_from = [&](const std::shared_ptr<nn::Module>& source, at::Device device) {
    shardine::export_model(source, folder, {.group = world()});
    const auto model = statistics(at::ones({3}, device), at::full({}, 5, at::kLong).to(device));
    shardine::load_pretrained(model, folder, {.group = world()});
    EXPECT_TRUE(model->buffers()[0].equal(mean));
    return model->buffers()[1].item<int64_t>();
  };
  EXPECT_EQ(
      load_from(statistics(mean.to(at::kFloat8_e4m3fn), at::full({1}, 7, at::kHalf)), at::kCPU), 7);
  EXPECT_EQ(load_from(statistics(mean.to(at::kInt)), at::kCPU), 5);
  EXPECT_EQ(load_from(statistics(mean), at::kMeta), 0);
  EXPECT_TRUE(throws_with(
      [&] {
        shardine::load_pretrained(nn::Linear(1, 1), folder, {.strict = false, .group = world()});
      },
      {"fills nothing", "'running_mean'"}));
}

}  // namespace
