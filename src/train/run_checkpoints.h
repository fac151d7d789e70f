#pragma once

#include "train/fingerprint.h"
#include "train/frozen_weights.h"
#include "train/run_folder.h"
#include "train/stepper.h"

#include <deque>

namespace shardine::detail {

/// All that a fit changes as it goes.
struct FitState {
  const Setting& setting;
  const std::vector<optim::Optimizer*>& optimizers;
  std::unique_ptr<Feed> feed;
  Fingerprint fingerprint;
  Stepper stepper{setting, optimizers};
  std::deque<optim::Schedule> schedules = {};
  Progress progress = {};
  int64_t validated_at = 0;
  double best = std::numeric_limits<double>::infinity();
};

/// Saves a fit's state in its folder, and resumes from there. Every method is collective.
class RunCheckpoints {
 public:
  RunCheckpoints(FitState& fit, Path folder);

  /// Loads the newest checkpoint and returns its path, if there is one. Rank 0 warns of each
  /// setting of the program that this overrides.
  std::optional<Path> resume();
  void save_step() { save_to(step_path(folder_, fit_.progress.step), options_.keep); }
  void save_best() { save_to(best_path(folder_), std::nullopt); }

 private:
  State state(const Stateful& model, FeedPosition& position);
  void check_data(const std::string& checkpoint, const std::string& data);
  Stateful model_without(const std::string& checkpoint, const std::string& frozen);
  void save_to(const Path& path, std::optional<int64_t> keep);

  FitState& fit_;
  const TrainerOptions& options_ = fit_.setting.options;
  const Group& group_ = fit_.setting.model.group();
  Path folder_;
  std::string data_ = fit_.feed->description();
  FrozenWeights frozen_{fit_.setting.model};
  std::string frozen_digest_;  ///< before any callback or step; empty if they are saved
};

}  // namespace shardine::detail
