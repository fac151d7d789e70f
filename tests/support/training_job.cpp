// usage: training_job KEY=VALUE...
// A small fit for tests/python/trainer. The calls of `setting` and `number` name the keys. It
// prints how many samples rank 0 has read, and the weights.

#include "file_faults.h"

#include <shardine/shardine.h>

#include <dlfcn.h>
#include <fcntl.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>
#include <unistd.h>

#include <csignal>
#include <cstdarg>
#include <iostream>
#include <random>
#include <thread>

namespace {

namespace nn = torch::nn;

std::map<std::string, std::string>& settings() {
  static auto& all = *new std::map<std::string, std::string>();  // `fcntl` may be called at exit
  return all;
}

std::string setting(const std::string& key, const std::string& otherwise = "") {
  return settings().contains(key) ? settings().at(key) : otherwise;
}

int64_t number(const std::string& key, int64_t otherwise) {
  return std::stoll(setting(key, std::to_string(otherwise)));
}

/// Samples from `changed_from` on are other ones, and `rounding` changes the last bits of all.
struct Samples {
  [[nodiscard]] static size_t size() { return number("size", 40); }

  shardine::Batch get_batch(const std::vector<size_t>& indices) {
    const at::Tensor index = torch::tensor(std::vector<int64_t>(indices.begin(), indices.end()));
    const at::Tensor id = index + index.ge(number("changed_from", INT64_MAX)).to(at::kLong);
    at::Tensor data = (id.remainder(1009).unsqueeze(1) * at::arange(1, 6)).to(at::kFloat).sin();
    data = number("rounding", 0) == 1 ? data.nextafter(data + 1) : data;
    if (setting("augment") == "torch") {
      data += at::randn_like(data);
    }
    for (int64_t row = 0; setting("augment") == "rarely" && row < data.size(0); ++row) {
      data[row] *= own_generator() % 20 == 0 ? -1 : 1;
    }
    *reads += std::ssize(indices);
    return {data, id.remainder(3).to(at::kFloat).unsqueeze(1)};
  }

  int64_t* reads;
  std::mt19937 own_generator{std::random_device()()};
};

void train(const shardine::Group& world) {
  torch::manual_seed(0);
  nn::Sequential net;
  net->push_back(setting("module", "first"), shardine::unit(nn::Linear(5, 8)));
  net->push_back(nn::Dropout(0.2));
  net->push_back(nn::Linear(8, 1));
  const auto after_step = [&](const shardine::Progress& progress) {
    if (progress.step == number("pause_at", -1) && world.rank() == 0) {
      std::cout << "paused\n" << std::flush;
      while (!std::filesystem::exists(setting("until"))) {
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
    }
    if (progress.step == number("fail_at", -1)) {
      throw std::runtime_error("the planted fault in " + setting("metric0"));
    }
  };
  shardine::Trainer trainer(net, world,
                            {.steps = number("steps", 12),
                             .validate_every = 4,
                             .folder = setting("folder"),
                             .checkpoint_every = 3,
                             .compare_samples = number("compare_samples", 1) == 1,
                             .log_every = 2,
                             .callbacks = {std::make_shared<shardine::Every>(1, after_step)}});
  shardine::optim::Adam optimizer(trainer.parameters(), {.lr = 0.03});
  torch::manual_seed(1 + world.rank());
  const auto step = [&](const shardine::Batch& batch, shardine::Step& own) {
    const at::Tensor loss = (trainer.model()(batch.data) - batch.target).square().mean();
    for (int i = 0; settings().contains(c10::str("metric", i)); ++i) {
      own.log(setting(c10::str("metric", i)), i + 0.5);
    }
    return loss;
  };
  int64_t reads = 0;
  const shardine::Loader training(Samples{&reads},
                                  {.batch_size = 2, .shuffle = number("shuffle", 1) == 1});
  shardine::Loader validation(Samples{&reads}, {.batch_size = 4});
  validation.size = 4;
  std::cout << c10::str("rank ", world.rank(), " is process ", ::getpid(), "\n") << std::flush;
  world.barrier();
  trainer.fit(optimizer, step, training, validation);
  std::ostream out(world.rank() == 0 ? std::cout.rdbuf() : nullptr);
  out << "read " << reads << " samples\nweights" << std::hexfloat;
  for (const shardine::Shard& shard : trainer.parameters()) {
    const at::Tensor weights = shard.whole().detach().flatten();
    for (int64_t i = 0; i < weights.numel(); ++i) {
      out << ' ' << weights[i].item<float>();
    }
  }
  out << '\n' << std::flush;
}

template <typename Function>
Function* real(const char* name) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, name));
}

int refused(int error) {
  errno = error;
  return -1;
}

}  // namespace

// What the file system `lacks`, beside the faults of file_faults.h.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,
// modernize-avoid-variadic-functions)
extern "C" {

int rename(const char* from, const char* to) noexcept {
  return setting("lacks") == "rename" ? refused(ENOSYS)
                                      : real<decltype(rename)>("rename")(from, to);
}

int fcntl(int descriptor, int command, ...) {
  std::va_list rest;
  va_start(rest, command);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  return command == F_SETLK && setting("lacks") == "locks"
             ? 0
             : real<decltype(fcntl)>("fcntl")(descriptor, command, argument);
}

int truncate(const char* path, off_t size) noexcept {
  const int result = real<decltype(truncate)>("truncate")(path, size);
  if (size == 0 && setting("killed") == "after_truncating") {
    std::ignore = std::raise(SIGKILL);
  }
  return result;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name,
// modernize-avoid-variadic-functions)

int main(int argc, char** argv) {
  for (const std::string word : std::span(argv + 1, argc - 1)) {
    settings()[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  }
  file_faults() = {.mark = setting("mount"),
                   .failing = static_cast<int>(number("killed_at", -1)),
                   .kills = 1,
                   .is_bucket = static_cast<int>(number("is_bucket", 0))};
  return shardine::launch({.ranks = static_cast<int>(number("ranks", 1))}, train);
}
