#include "comm/communicator.h"
#include "frontend/saving/state_access.h"
#include "train/log/reporter.h"
#include "train/run_checkpoints.h"
#include "train/session.h"
#include "train/stop_signal.h"

#include <shardine/train/trainer.h>

#include <c10/util/ScopeExit.h>

namespace shardine::detail {
namespace {

int64_t divided_up(int64_t count, int64_t by) { return count > 0 ? ((count - 1) / by) + 1 : 0; }

/// One call of `fit`.
class Fit {
 public:
  Fit(const Setting& setting, const std::vector<optim::Optimizer*>& optimizers,
      const Task& training, const Task* validation)
      : fit_{.setting = setting,
             .optimizers = optimizers,
             .feed = Feed::of(setting, training, /*is_training=*/true),
             .fingerprint = Fingerprint(training)},
        is_manual_(training.is_manual) {
    if (training.is_manual && options_.accumulate > 1) {
      throw std::invalid_argument(error_text(
          "fit",
          "a manual step decides when to step, so `accumulate` cannot apply. Leave it out."));
    }
    if (options_.plateau && validation == nullptr) {
      throw std::invalid_argument(error_text("fit", "a plateau needs a loader for validation."));
    }
    if (validation != nullptr) {
      validation_ = Feed::of(setting, *validation, /*is_training=*/false);
    }
  }
  Fit(const Fit&) = delete;
  Fit& operator=(const Fit&) = delete;

  ~Fit() {
    for (size_t i = 0; i < schedules_.size(); ++i) {
      const std::vector<double>& rates = schedules_[i].state_dict().base_lrs;
      for (size_t group = 0; group < rates.size(); ++group) {
        optimizers_[i]->set_lr(group, rates[group]);
      }
    }
  }

  Progress run() {
    auto if_failed = c10::make_scope_exit(
        [&] { std::ranges::for_each(options_.callbacks, &Callback::on_error); });
    start();
    while (true) {
      bool is_signalled = agree_on_stopping();
      if (!is_signalled && is_validation_due()) {
        validate();
        is_signalled = agree_on_stopping();
      }
      if (is_over() || is_signalled) {
        finish(is_signalled);
        if_failed.release();
        return {progress_.step, progress_.epoch, progress_.metrics, progress_.stop};
      }
      if (progress_.step % options_.checkpoint_every == 0) {
        save_step();
      }
      train_step();
    }
  }

 private:
  [[nodiscard]] int64_t last_step() const {
    const int64_t limit = options_.steps.value_or(kUnknownSteps);
    if (options_.steps && !options_.epochs) {
      return limit;
    }
    const auto epochs_left = static_cast<double>(options_.epochs.value_or(1) - progress_.epoch);
    const Split* split = feed_.split();
    if (epochs_left < 1 || split == nullptr) {
      return epochs_left < 1 ? std::min(limit, progress_.step) : limit;
    }
    const auto steps_for = [&](int64_t samples) {
      return static_cast<double>(
          divided_up(divided_up(samples, split->stride()), options_.accumulate));
    };
    const double left = steps_for(split->epoch_size() - feed_.position().taken) +
                        ((epochs_left - 1) * steps_for(split->epoch_size()));
    return std::min(limit, progress_.step + static_cast<int64_t>(std::min(left, 1e18)));
  }

  [[nodiscard]] bool is_over() const { return progress_.stop || progress_.step >= last_step(); }

  [[nodiscard]] bool is_validation_due() const {
    return validation_ != nullptr && progress_.step != fit_.validated_at &&
           (is_turn_to_validate() || is_over());
  }

  [[nodiscard]] bool is_turn_to_validate() const {
    return options_.validate_every ? progress_.step % *options_.validate_every == 0
                                   : feed_.position().taken == 0;
  }

  void tell_callbacks(void (Callback::*hook)(Progress&)) {
    for (const auto& callback : options_.callbacks) {
      (*callback.*hook)(progress_);
    }
  }

  void start() {
    std::optional<optim::Plateau> plateau = options_.plateau;
    if (plateau) {
      plateau->maximize = false;  // it is told a score
    }
    for (size_t i = 0; i < optimizers_.size() && (options_.schedule || plateau); ++i) {
      schedules_.emplace_back(*optimizers_[i], options_.schedule.value_or(optim::Curve()), plateau);
    }
    progress_.model = &fit_.setting.model;
    progress_.module = &fit_.setting.module;
    progress_.optimizers = optimizers_;
    progress_.log = [this](const std::string& name, double value) {
      reporter_.record({{name, value}});
    };
    feed_.seek({});
    if (!options_.folder.empty()) {
      open_folder();
    }
    tell_callbacks(&Callback::on_setup);
    if (checkpoints_) {
      if (const std::optional<Path> latest = checkpoints_->resume()) {
        reporter_.display().say(c10::str("resumed from ", latest->string()));
      }
      progress_.epoch = feed_.position().epoch;
      signal_.emplace();
    }
    for (size_t i = 0; i < optimizers_.size() && options_.max_grad_norm; ++i) {
      StateAccess::set_max_grad_norm(*optimizers_[i], *options_.max_grad_norm);
    }
    saved_at_ = progress_.step;
    if (claim_) {
      reporter_.start_journal(*claim_);
    }
    tell_callbacks(&Callback::on_start);
  }

  void open_folder() {
    const Path folder = as_error("fit", [&] {
      store_of(expanded(options_.folder));  // which refuses a URL
      return resolved(options_.folder);
    });
    if (group_.rank() == 0) {
      as_error("fit", [&] { claim_.emplace(folder); });
    }
    checkpoints_.emplace(fit_, folder);
  }

  /// Whether a signal has reached any rank.
  bool agree_on_stopping() {
    if (!signal_ && options_.callbacks.empty()) {
      return false;
    }
    const std::vector<double> votes =
        summed(group_, "the choice to stop",
               {progress_.stop ? 1.0 : 0.0, signal_ && StopSignal::has_come() ? 1.0 : 0.0});
    progress_.stop = votes[0] > 0;
    return votes[1] > 0;
  }

  void train_step() {
    const auto start = Clock::now();
    if ((progress_.step + 1) % options_.log_every == 0 || progress_.step + 1 == last_step()) {
      stepper_.measure_norms();
    }
    std::vector<Share> shares;
    const FeedPosition& position = feed_.position();
    while (std::ssize(shares) < options_.accumulate && position.epoch == progress_.epoch) {
      const Split* noted = claim_ ? feed_.split() : nullptr;
      shares.push_back(feed_.next(
          noted != nullptr ? fit_.fingerprint.noter(*noted, position.epoch, position.taken)
                           : OnBatch()));
    }
    const double lr = optimizers_[0]->lr(0);
    const double counted = stepper_.train(progress_.step + 1, shares, is_manual_);
    ++progress_.step;
    progress_.epoch = position.epoch;
    for (optim::Schedule& schedule : schedules_) {
      schedule.step();
    }
    reporter_.add_step(counted, Clock::now() - start);
    progress_.metrics["lr"] = lr;
    if (progress_.step % options_.log_every == 0) {
      reporter_.report_training(stepper_, last_step());
    }
    reporter_.display().advance(progress_.step, last_step());
    tell_callbacks(&Callback::on_step);
  }

  /// Runs `use` on the metrics of a validation, unless a signal cuts that short.
  void measure(c10::function_ref<void(const Metrics&)> use) {
    size_t told = 0;
    const auto tell_end = [&] {
      while (told > 0) {
        options_.callbacks[--told]->after_validation(progress_);
      }
    };
    try {
      while (told < options_.callbacks.size()) {
        options_.callbacks[told++]->before_validation(progress_);
      }
      if (const auto metrics = run_validation(fit_.setting, *validation_, stepper_,
                                              [&] { return signal_ && agree_on_stopping(); })) {
        use(*metrics);
      }
    } catch (...) {
      tell_end();
      throw;
    }
    tell_end();
  }

  void validate() {
    reporter_.report_training(stepper_, last_step());
    measure([&](const Metrics& metrics) { follow_validation(metrics); });
  }

  void follow_validation(const Metrics& metrics) {
    fit_.validated_at = progress_.step;
    saved_at_ = -1;
    reporter_.report_validation(metrics, last_step());
    // One that only ends a fit must not change how a resumed run goes on.
    if (is_turn_to_validate()) {
      for (size_t i = 0; i < schedules_.size() && options_.plateau; ++i) {
        schedules_[i].report(options_.monitor.score(metrics));
      }
      tell_callbacks(&Callback::on_validation);
    }
    const std::string& monitored = options_.monitor.name;
    const bool wants_best =
        monitored == shardine::Monitor().name ? metrics.contains(monitored) : !monitored.empty();
    if (checkpoints_ && wants_best) {
      if (const double score = options_.monitor.score(metrics); score < fit_.best) {
        fit_.best = score;
        RunCheckpoints& checkpoints = *checkpoints_;
        prepare_save();
        checkpoints.save_best();
      }
    }
    has_measured_ = true;
  }

  void prepare_save() {
    check_finite_weights(fit_.setting.model, progress_.step);
    reporter_.sync();
  }

  void save_step() {
    if (checkpoints_ && std::exchange(saved_at_, progress_.step) != progress_.step) {
      RunCheckpoints& checkpoints = *checkpoints_;
      prepare_save();
      checkpoints.save_step();
    }
  }

  void finish(bool is_signalled) {
    reporter_.report_training(stepper_, last_step());
    save_step();
    if (validation_ != nullptr && !has_measured_ && !is_signalled) {  // an earlier run did the rest
      measure([&](Metrics metrics) { progress_.metrics.merge(metrics); });
    }
    if (!is_signalled) {
      tell_callbacks(&Callback::on_end);
    }
    reporter_.sync();
    if (is_signalled) {
      group_.barrier();
      throw Interrupted(error_text("fit", "stopped by a signal after step ", progress_.step,
                                   ". Run again to resume from ", options_.folder.string(), "."));
    }
  }

  FitState fit_;
  const TrainerOptions& options_ = fit_.setting.options;
  const Group& group_ = fit_.setting.model.group();
  const std::vector<optim::Optimizer*>& optimizers_ = fit_.optimizers;
  std::deque<optim::Schedule>& schedules_ = fit_.schedules;
  Stepper& stepper_ = fit_.stepper;
  Feed& feed_ = *fit_.feed;
  Progress& progress_ = fit_.progress;
  bool is_manual_;
  std::unique_ptr<Feed> validation_;

  std::optional<RunCheckpoints> checkpoints_;
  std::optional<FolderClaim> claim_;  ///< on rank 0
  int64_t saved_at_ = 0;
  bool has_measured_ = false;
  std::optional<StopSignal> signal_;
  Reporter reporter_{options_, group_, progress_};
};

}  // namespace

Progress fit_task(const Setting& setting, const std::vector<optim::Optimizer*>& optimizers,
                  const Task& training, const Task* validation) {
  Progress progress;
  run_session(setting, optimizers, /*is_training=*/true,
              [&] { progress = Fit(setting, optimizers, training, validation).run(); });
  return progress;
}

}  // namespace shardine::detail
