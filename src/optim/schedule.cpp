#include <shardine/optim/schedule.h>

#include "comm/communicator.h"

#include <shardine/error.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace shardine::optim {
namespace {

void require_steps(int64_t steps) {
  detail::require("schedule", steps > 0, "the number of steps must be positive",
                  static_cast<double>(steps));
}

void require_factor(double factor) {
  detail::require("schedule", factor >= 0 && std::isfinite(factor), "a factor must not be negative",
                  factor);
}

double share_of(double done, double all) { return all > 0 ? std::clamp(done / all, 0.0, 1.0) : 1; }

double along_cosine(double from, double to, double share) {
  return to + ((from - to) * (1 + std::cos(std::numbers::pi * share)) / 2);
}

/// Collective on shards. If ranks saw different numbers, their learning rates would diverge.
double mean_over_ranks(const Optimizer& optimizer, double metric) {
  for (const Shard& shard : optimizer.parameters()) {
    if (const Group& group = shard.group(); group.size() > 1) {
      const std::vector<double> all =
          group.communicator().agree({"schedule", "a report to a plateau"}, metric);
      const double sum = std::accumulate(all.begin(), all.end(), 0.0);
      return std::ranges::count(all, metric) == group.size() ? metric : sum / group.size();
    }
  }
  return metric;
}

}  // namespace

Curve::Curve() : factor_([](int64_t /*step*/) { return 1.0; }) {}

Curve::Curve(std::function<double(int64_t)> factor) : factor_(std::move(factor)) {}

Curve Curve::then(int64_t steps, const Curve& next) const {
  detail::require("schedule", steps >= 0, "the number of steps must not be negative",
                  static_cast<double>(steps));
  return Curve([first = *this, steps, next](int64_t step) {
    return step < steps ? first(step) : next(step - steps);
  });
}

Curve Curve::operator*(const Curve& other) const {
  return Curve([first = *this, other](int64_t step) { return first(step) * other(step); });
}

Curve warmup(int64_t steps) {
  detail::require("schedule", steps >= 0, "the number of steps must not be negative",
                  static_cast<double>(steps));
  return Curve([=](int64_t step) {
    return share_of(static_cast<double>(step + 1), static_cast<double>(steps));
  });
}

Curve linear(int64_t steps, double from, double to) {
  require_steps(steps);
  require_factor(from);
  require_factor(to);
  return Curve([=](int64_t step) {
    return std::lerp(from, to, share_of(static_cast<double>(step), static_cast<double>(steps)));
  });
}

Curve cosine(int64_t steps, double floor) {
  require_steps(steps);
  require_factor(floor);
  return Curve([=](int64_t step) {
    return along_cosine(1, floor, share_of(static_cast<double>(step), static_cast<double>(steps)));
  });
}

Curve step_decay(int64_t step_size, double gamma) {
  require_steps(step_size);
  require_factor(gamma);
  return Curve([=](int64_t step) {
    const int64_t decays = step / step_size;
    return std::pow(gamma, static_cast<double>(decays));
  });
}

Curve one_cycle(int64_t steps, const OneCycleOptions& options) {
  require_steps(steps);
  detail::require("schedule", options.pct_start >= 0 && options.pct_start <= 1,
                  "pct_start must lie in [0, 1]", options.pct_start);
  detail::require("schedule", options.div_factor > 0, "div_factor must be positive",
                  options.div_factor);
  detail::require("schedule", options.final_div_factor > 0, "final_div_factor must be positive",
                  options.final_div_factor);
  const double start = 1 / options.div_factor;
  const double end = start / options.final_div_factor;
  const double peak = (options.pct_start * static_cast<double>(steps)) - 1;
  return Curve([=](int64_t step) {
    const auto now = static_cast<double>(step);
    return now <= peak
               ? along_cosine(start, 1, share_of(now, peak))
               : along_cosine(1, end, share_of(now - peak, static_cast<double>(steps - 1) - peak));
  });
}

Schedule::Schedule(Optimizer& optimizer, Curve curve, std::optional<Plateau> plateau)
    : optimizer_(&optimizer), curve_(std::move(curve)), plateau_(plateau) {
  if (plateau) {
    detail::require("schedule", plateau->factor > 0 && plateau->factor < 1,
                    "a plateau's factor must lie in (0, 1)", plateau->factor);
    detail::require("schedule", plateau->floor >= 0 && plateau->floor <= 1,
                    "a plateau's floor must lie in [0, 1]", plateau->floor);
    detail::require("schedule", plateau->threshold >= 0,
                    "a plateau's threshold must not be negative", plateau->threshold);
    const auto least = static_cast<double>(std::min(plateau->patience, plateau->cooldown));
    detail::require("schedule", least >= 0,
                    "a plateau's patience and cooldown must not be negative", least);
  }
  apply();
}

void Schedule::apply() {
  for (size_t group = 0; group < optimizer_->param_group_count(); ++group) {
    if (group == state_.base_lrs.size()) {
      state_.base_lrs.push_back(optimizer_->lr(group));
    }
    optimizer_->set_lr(group, state_.base_lrs[group] * curve_(state_.steps) * state_.reduction);
  }
}

void Schedule::step() {
  ++state_.steps;
  apply();
}

void Schedule::report(double metric) {
  if (!plateau_) {
    throw Error(detail::error_text(
        "schedule", "this schedule has no plateau to report to. Pass one to its constructor."));
  }
  const double score = mean_over_ranks(*optimizer_, plateau_->maximize ? -metric : metric);
  const double best = state_.best.value_or(INFINITY);
  if (score < (state_.best ? best - (std::abs(best) * plateau_->threshold) : best)) {
    state_.best = score;
    state_.bad_reports = 0;
  } else {
    ++state_.bad_reports;
  }
  if (state_.cooldown_left > 0) {
    --state_.cooldown_left;
    state_.bad_reports = 0;
  }
  if (state_.bad_reports > plateau_->patience) {
    state_.reduction = std::max(state_.reduction * plateau_->factor, plateau_->floor);
    state_.cooldown_left = plateau_->cooldown;
    state_.bad_reports = 0;
  }
  apply();
}

void Schedule::check_fit(const StateDict& dict) const {
  detail::require("schedule", dict.base_lrs.size() == optimizer_->param_group_count(),
                  "the saved schedule must have a rate for each parameter group",
                  static_cast<double>(dict.base_lrs.size()));
  detail::require("schedule", dict.steps >= 0, "the number of steps must not be negative",
                  static_cast<double>(dict.steps));
}

void Schedule::load_state_dict(const StateDict& dict) {
  check_fit(dict);
  state_ = dict;
  apply();
}

}  // namespace shardine::optim
