#pragma once

#include <shardine/checkpoint.h>
#include <shardine/train/step.h>

#include <chrono>
#include <functional>
#include <limits>

namespace shardine {

/// Where a fit stands. It is the same on all ranks.
struct Progress {
  /// How many of each are complete.
  int64_t step = 0;
  int64_t epoch = 0;
  /// The latest of each metric.
  Metrics metrics = {};
  /// A callback sets this to end the fit. It is enough if one rank does.
  bool stop = false;

  // What a callback may use during the fit. The progress that `fit` returns has none of it.

  const ShardedModel* model = nullptr;
  torch::nn::Module* module = nullptr;
  std::vector<optim::Optimizer*> optimizers = {};
  /// Puts a value among the `metrics`, and rank 0's in the logs of this step. It is not collective.
  std::function<void(const std::string& name, double value)> log = {};
};

/// Every rank calls these, so they may be collective.
class Callback {
 public:
  virtual ~Callback() = default;

  /// Before any resume, with the model on its device. What `state` refers to can be made here.
  virtual void on_setup(Progress& /*progress*/) {}
  /// After any resume.
  virtual void on_start(Progress& /*progress*/) {}
  virtual void on_step(Progress& /*progress*/) {}
  /// Not after one that is out of turn, and only ends a fit.
  virtual void on_validation(Progress& /*progress*/) {}
  /// Around each validation of a fit, with `on_validation` and the save of the best checkpoint.
  /// The second is called after an error too.
  virtual void before_validation(Progress& /*progress*/) {}
  virtual void after_validation(Progress& /*progress*/) {}
  /// One of these ends a fit: the first after its last checkpoint, the second if it throws.
  virtual void on_end(Progress& /*progress*/) {}
  virtual void on_error() noexcept {}
  /// What the Trainer's checkpoints keep of it. A resume restores it if the run had a callback of
  /// this class with the same names, so callbacks may be added and removed between runs.
  virtual State state() { return {}; }
};

/// A metric of validation, and which way is better.
struct Monitor {
  std::string name = "val_loss";
  bool maximize = false;

  /// Lower is better. Throws if there is no such metric.
  [[nodiscard]] double score(const Metrics& metrics) const;
};

struct EarlyStoppingOptions {
  Monitor monitor = {};
  /// How many validations in a row may bring no improvement.
  int64_t patience = 3;
  /// What counts as one.
  double min_delta = 0;
};

class EarlyStopping : public Callback {
 public:
  explicit EarlyStopping(EarlyStoppingOptions options = {});
  void on_start(Progress& progress) override;
  void on_validation(Progress& progress) override;
  State state() override { return {{"best", best_}, {"waited", waited_}}; }

 private:
  EarlyStoppingOptions options_;
  double best_ = std::numeric_limits<double>::infinity();
  int64_t waited_ = 0;
};

/// Ends a fit after this long. A resumed one has as long again.
class TimeLimit : public Callback {
 public:
  explicit TimeLimit(std::chrono::duration<double> limit) : limit_(limit) {}
  void on_start(Progress& progress) override;
  void on_step(Progress& progress) override;

 private:
  std::chrono::duration<double> limit_;
  std::chrono::steady_clock::time_point start_;
};

struct EmaOptions {
  double decay = 0.999;
  /// After step n the decay is at most (1 + n) / (10 + n), so that the first weights soon fade.
  bool warm_up = true;
};

/// An exponential moving average of the optimizers' parameters, in shards of fp32 or wider.
/// Validation runs on it, the best checkpoint has it as its model, and so does the model once the
/// fit has ended. Buffers are not averaged.
class Ema : public Callback {
 public:
  explicit Ema(const EmaOptions& options = {});
  void on_setup(Progress& progress) override;
  void on_start(Progress& progress) override;
  void on_step(Progress& progress) override;
  void before_validation(Progress& progress) override;
  void after_validation(Progress& progress) override;
  void on_end(Progress& progress) override;
  void on_error() noexcept override { weights_.clear(); }
  State state() override;

 private:
  struct Weight {
    std::string name;
    at::Tensor trained;
    Shard average;
    at::Tensor set_aside = {};  ///< the trained values, during a validation
  };

  EmaOptions options_;
  std::vector<Weight> weights_;
  int64_t steps_ = 0;
};

/// Calls a function after every so many steps.
class Every : public Callback {
 public:
  Every(int64_t steps, std::function<void(Progress&)> action);
  void on_step(Progress& progress) override;

 private:
  int64_t steps_;
  std::function<void(Progress&)> action_;
};

}  // namespace shardine
