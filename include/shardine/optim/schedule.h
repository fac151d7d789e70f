#pragma once

#include <shardine/optim/optimizer.h>

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <vector>

namespace shardine::optim {

/// A factor on the learning rate, by the number of steps taken. Past its end it stays where it is.
class Curve {
 public:
  /// The constant 1.
  Curve();
  explicit Curve(std::function<double(int64_t step)> factor);

  double operator()(int64_t step) const { return factor_(step); }
  /// This curve for `steps` steps, and then `next` from its beginning.
  [[nodiscard]] Curve then(int64_t steps, const Curve& next) const;
  /// Both at once.
  Curve operator*(const Curve& other) const;

 private:
  std::function<double(int64_t)> factor_;
};

/// Rises as 1/steps, 2/steps, ... to 1.
Curve warmup(int64_t steps);
/// Goes straight from `from` to `to`.
Curve linear(int64_t steps, double from, double to);
/// Falls from 1 to `floor` along half a cosine.
Curve cosine(int64_t steps, double floor = 0);
/// Multiplies by `gamma` after every `step_size` steps.
Curve step_decay(int64_t step_size, double gamma);

struct OneCycleOptions {
  double pct_start = 0.3;
  double div_factor = 25;
  double final_div_factor = 1e4;
};
/// The learning rates of torch's `OneCycleLR`, with the optimizer's as the peak. It leaves the
/// momentum alone.
Curve one_cycle(int64_t steps, const OneCycleOptions& options = {});

/// Multiplies the learning rate by `factor` once a metric has not improved for over `patience`
/// reports, as torch's `ReduceLROnPlateau` does.
struct Plateau {
  double factor = 0.1;
  int64_t patience = 10;
  /// The relative change that counts as an improvement.
  double threshold = 1e-4;
  int64_t cooldown = 0;
  /// The reductions together go no lower than this factor.
  double floor = 0;
  bool maximize = false;
};

/// Sets each group's learning rate to the one it has now, times the curve, times the reductions of
/// the plateau. The optimizer must outlive it.
class Schedule {
 public:
  struct StateDict {
    std::vector<double> base_lrs = {};
    int64_t steps = 0;
    double reduction = 1;
    std::optional<double> best = std::nullopt;
    int64_t bad_reports = 0;
    int64_t cooldown_left = 0;
  };

  Schedule(Optimizer& optimizer, Curve curve, std::optional<Plateau> plateau = std::nullopt);

  /// Call it after each step of the optimizer.
  void step();
  /// Tells the plateau of a metric. On shards it is collective, and takes the mean over the ranks.
  void report(double metric);

  [[nodiscard]] const StateDict& state_dict() const { return state_; }
  void load_state_dict(const StateDict& dict);

 private:
  friend struct detail::StateAccess;
  void check_fit(const StateDict& dict) const;
  void apply();

  Optimizer* optimizer_;
  Curve curve_;
  std::optional<Plateau> plateau_;
  StateDict state_;
};

}  // namespace shardine::optim
