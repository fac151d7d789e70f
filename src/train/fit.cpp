#include "checkpoint/reading/opening.h"
#include "comm/communicator.h"
#include "frontend/saving/state_access.h"
#include "train/fingerprint.h"
#include "train/log/reporter.h"
#include "train/pending_gradients.h"
#include "train/run_folder.h"
#include "train/session.h"
#include "train/stop_signal.h"

#include <shardine/train/trainer.h>

#include <deque>

namespace shardine::detail {
namespace {

int64_t divided_up(int64_t count, int64_t by) { return count > 0 ? ((count - 1) / by) + 1 : 0; }

/// One call of `fit`.
class Fit {
 public:
  Fit(const Setting& setting, const std::vector<optim::Optimizer*>& optimizers,
      const Task& training, const Task* validation)
      : setting_(setting),
        optimizers_(optimizers),
        training_(training),
        validation_(validation),
        split_(agreed_split(setting, training, /*is_training=*/true)),
        stepper_(setting, optimizers) {
    if (training.is_manual && options_.accumulate > 1) {
      throw std::invalid_argument(error_text(
          "fit",
          "a manual step decides when to step, so `accumulate` cannot apply. Leave it out."));
    }
    if (options_.plateau && validation == nullptr) {
      throw std::invalid_argument(error_text("fit", "a plateau needs a loader for validation."));
    }
    if (validation != nullptr) {
      validation_split_ = agreed_split(setting, *validation, /*is_training=*/false);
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
    start();
    while (true) {
      bool is_signalled = agree_on_stopping();
      if (!is_signalled && is_validation_due()) {
        validate();
        is_signalled = agree_on_stopping();
      }
      if (is_over() || is_signalled) {
        return finish(is_signalled);
      }
      if (progress_.step % options_.checkpoint_every == 0) {
        save_step();
      }
      train_step();
    }
  }

 private:
  [[nodiscard]] int64_t last_step() const {
    const int64_t limit = options_.steps.value_or(std::numeric_limits<int64_t>::max());
    if (options_.steps && !options_.epochs) {
      return limit;
    }
    const auto steps_for = [&](int64_t samples) {
      return static_cast<double>(
          divided_up(divided_up(samples, split_.stride()), options_.accumulate));
    };
    const auto epochs_left = static_cast<double>(options_.epochs.value_or(1) - progress_.epoch);
    const double left = epochs_left < 1 ? 0
                                        : steps_for(split_.epoch_size() - taken_) +
                                              ((epochs_left - 1) * steps_for(split_.epoch_size()));
    return std::min(limit, progress_.step + static_cast<int64_t>(std::min(left, 1e18)));
  }

  [[nodiscard]] bool is_over() const { return progress_.stop || progress_.step >= last_step(); }

  [[nodiscard]] bool is_validation_due() const {
    return validation_ != nullptr && progress_.step != validated_at_ &&
           (is_turn_to_validate() || is_over());
  }

  [[nodiscard]] bool is_turn_to_validate() const {
    return options_.validate_every ? progress_.step % *options_.validate_every == 0 : taken_ == 0;
  }

  State state() {
    State state{{"model", setting_.model}, {"scaler", stepper_.scaler()},
                {"step", progress_.step},  {"epoch", progress_.epoch},
                {"trainer.taken", taken_}, {"trainer.validated_at", validated_at_},
                {"trainer.data", data_},   {"trainer.best", best_}};
    for (size_t i = 0; i < optimizers_.size(); ++i) {
      const std::string number = optimizers_.size() > 1 ? c10::str(".", i) : "";
      state.push_back({"optimizer" + number, *optimizers_[i]});
      if (!schedules_.empty()) {
        state.push_back({"schedule" + number, schedules_[i]});
      }
    }
    for (size_t i = 0; i < options_.callbacks.size(); ++i) {
      for (const auto& [name, stateful] : options_.callbacks[i]->state()) {
        state.push_back({c10::str("callback.", i, ".", name), stateful});
      }
    }
    return state;
  }

  void start() {
    std::optional<optim::Plateau> plateau = options_.plateau;
    if (plateau) {
      plateau->maximize = false;  // it is told a score
    }
    for (size_t i = 0; i < optimizers_.size() && (options_.schedule || plateau); ++i) {
      schedules_.emplace_back(*optimizers_[i], options_.schedule.value_or(optim::Curve()), plateau);
    }
    if (!options_.folder.empty()) {
      folder_ = as_error("fit", [&] {
        store_of(expanded(options_.folder));  // which refuses a URL
        return resolved(options_.folder);
      });
      if (group_.rank() == 0) {
        as_error("fit", [&] { claim_.emplace(folder_); });
      }
      resume();
      signal_.emplace();
    }
    for (size_t i = 0; i < optimizers_.size() && options_.max_grad_norm; ++i) {
      StateAccess::set_max_grad_norm(*optimizers_[i], *options_.max_grad_norm);
    }
    saved_at_ = progress_.step;
    if (claim_) {
      reporter_.start_journal(*claim_);
    }
    for (const auto& callback : options_.callbacks) {
      callback->on_start(progress_);
    }
  }

  void resume() {
    const EarlierRun earlier = find_earlier_run(folder_, group_);
    if (earlier.latest.empty()) {
      return;
    }
    std::string data;
    std::vector<int64_t> means;
    State notes{{"trainer.data", data}};
    const Source source =
        as_error("fit", [&] { return open_checkpoint(local_store(), earlier.latest); });
    if (source.manifest().items.contains("trainer.samples")) {  // version 0.1.0 wrote neither
      notes.push_back({"trainer.samples", fingerprint_.numbers()});
      notes.push_back({"trainer.means", means});
    }
    load(earlier.latest, notes, {.group = group_});
    check_data(earlier.latest, data);
    load(earlier.latest, state());
    load_pending_gradients(earlier.latest, optimizers_, group_);
    stepper_.means().restore(group_, means);
    reporter_.display().say(c10::str("resumed from ", earlier.latest));
    // It may be newer than the checkpoint that the run goes on from.
    if (earlier.has_best) {
      load(best_path(folder_), {{"trainer.best", best_}}, {.group = group_});
    }
    if (taken_ >= split_.epoch_size()) {  // drop_last on other ranks
      taken_ = 0;
      ++progress_.epoch;
    }
  }

  void check_data(const std::string& checkpoint, const std::string& data) {
    if (data != data_) {
      throw Error(error_text("fit", checkpoint, " is of a run on ", data, ", and this one has ",
                             data_, ". Use another folder for other data."));
    }
    if (!options_.compare_samples) {
      fingerprint_.numbers().clear();
    }
    const bool matches = group_.rank() != 0 || fingerprint_.matches();
    if (summed(group_, "the comparison of samples", {matches ? 0.0 : 1.0})[0] > 0) {
      group_.communicator().refuse(
          error_text("fit", checkpoint, " is of a run on other samples, though as many (", data,
                     "). Use another folder for other data, or set compare_samples = false to go "
                     "on with these."));
    }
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
    std::vector<Share> shares;
    for (; std::ssize(shares) < options_.accumulate && taken_ < split_.epoch_size();
         taken_ += split_.stride()) {
      const OnBatch note = claim_ ? fingerprint_.noter(split_, progress_.epoch, taken_) : OnBatch();
      shares.push_back(share_of(training_, split_, setting_, progress_.epoch, taken_, note));
    }
    const double lr = optimizers_[0]->lr(0);
    const double counted = stepper_.train(progress_.step + 1, shares, training_.is_manual);
    ++progress_.step;
    if (taken_ >= split_.epoch_size()) {
      taken_ = 0;
      ++progress_.epoch;
    }
    for (optim::Schedule& schedule : schedules_) {
      schedule.step();
    }
    reporter_.add_step(counted, Clock::now() - start);
    progress_.metrics["lr"] = lr;
    if (progress_.step % options_.log_every == 0) {
      reporter_.report_training(stepper_, last_step());
    }
    reporter_.display().advance(progress_.step, last_step());
    for (const auto& callback : options_.callbacks) {
      callback->on_step(progress_);
    }
  }

  std::optional<Metrics> measure() {
    // NOLINTNEXTLINE(*-optional-access)
    return run_validation(setting_, *validation_, *validation_split_, stepper_,
                          [&] { return signal_ && agree_on_stopping(); });
  }

  void validate() {
    reporter_.report_training(stepper_, last_step());
    const std::optional<Metrics> metrics = measure();
    if (!metrics) {
      return;
    }
    validated_at_ = progress_.step;
    saved_at_ = -1;
    reporter_.report_validation(*metrics, last_step());
    // One that only ends a fit must not change how a resumed run goes on.
    if (is_turn_to_validate()) {
      for (size_t i = 0; i < schedules_.size() && options_.plateau; ++i) {
        schedules_[i].report(options_.monitor.score(*metrics));
      }
      for (const auto& callback : options_.callbacks) {
        callback->on_validation(progress_);
      }
    }
    const std::string& monitored = options_.monitor.name;
    const bool wants_best =
        monitored == shardine::Monitor().name ? metrics->contains(monitored) : !monitored.empty();
    if (!options_.folder.empty() && wants_best) {
      if (const double score = options_.monitor.score(*metrics); score < best_) {
        best_ = score;
        save_to(best_path(folder_), std::nullopt);
      }
    }
    has_measured_ = true;
  }

  void save_step() {
    if (!options_.folder.empty() && std::exchange(saved_at_, progress_.step) != progress_.step) {
      save_to(step_path(folder_, progress_.step), options_.keep);
    }
  }

  void save_to(const Path& path, std::optional<int64_t> keep) {
    check_finite_weights(setting_.model, progress_.step);
    reporter_.sync();
    const std::vector<double> samples =
        group_.communicator().agree({"fit", "the notes on the samples"},
                                    claim_ ? fingerprint_.numbers() : std::vector<double>())[0];
    const std::vector<int64_t> means = stepper_.means().pool(group_);
    State all = state();
    all.insert(all.end(), {{"trainer.samples", samples}, {"trainer.means", means}});
    add_pending_gradients(all, optimizers_);
    save(path, all, {.keep = keep});
  }

  Progress finish(bool is_signalled) {
    reporter_.report_training(stepper_, last_step());
    save_step();
    if (validation_ != nullptr && !has_measured_ && !is_signalled) {  // an earlier run did the rest
      progress_.metrics.merge(measure().value_or(Metrics()));
    }
    reporter_.sync();
    if (is_signalled) {
      group_.barrier();
      throw Interrupted(error_text("fit", "stopped by a signal after step ", progress_.step,
                                   ". Run again to resume from ", options_.folder.string(), "."));
    }
    return progress_;
  }

  const Setting& setting_;
  const TrainerOptions& options_ = setting_.options;
  const Group& group_ = setting_.model.group();
  const std::vector<optim::Optimizer*>& optimizers_;
  const Task& training_;
  const Task* validation_;
  Split split_;
  std::optional<Split> validation_split_;
  Stepper stepper_;
  std::deque<optim::Schedule> schedules_;

  // What a checkpoint keeps.
  Progress progress_;
  int64_t taken_ = 0;  ///< samples of this epoch
  int64_t validated_at_ = 0;
  double best_ = std::numeric_limits<double>::infinity();
  std::string data_ =
      c10::str(training_.size, " samples ",
               training_.options.shuffle ? c10::str("shuffled by seed ", training_.options.seed)
                                         : "in order");
  Fingerprint fingerprint_{training_};

  Path folder_;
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
