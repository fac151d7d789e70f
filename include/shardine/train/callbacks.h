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
};

/// Every rank calls these, so they may be collective.
class Callback {
 public:
  virtual ~Callback() = default;

  /// After any resume.
  virtual void on_start(Progress& /*progress*/) {}
  virtual void on_step(Progress& /*progress*/) {}
  /// Not after one that is out of turn, and only ends a fit.
  virtual void on_validation(Progress& /*progress*/) {}
  /// What the Trainer's checkpoints keep of it.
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
