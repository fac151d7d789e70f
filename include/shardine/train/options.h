#pragma once

#include <shardine/optim/grad_scaler.h>
#include <shardine/optim/schedule.h>
#include <shardine/policies.h>
#include <shardine/train/callbacks.h>

#include <filesystem>
#include <memory>
#include <optional>

namespace shardine {

enum class Precision : uint8_t {
  kAsBuilt,    ///< the model's own dtypes, or those of its `mp_policy`
  kBf16Mixed,  ///< autocast to bf16
  kFp16Mixed,  ///< autocast to fp16, with loss scaling
};

/// Every rank must pass the same. A step is one update by each optimizer.
struct TrainerOptions {
  /// A fit ends at whichever comes first. With neither, it takes one epoch.
  std::optional<int64_t> steps = {};
  std::optional<int64_t> epochs = {};

  /// The strategy, the device and the rest.
  ShardOptions shard = {};
  Precision precision = Precision::kAsBuilt;
  /// Loss scaling is on under `kFp16Mixed`, and when the root computes in fp16.
  GradScalerOptions scaler = {};
  /// Batches in a step. An epoch's last step may have fewer.
  int64_t accumulate = 1;
  /// Several optimizers share one loss and one backward, as Muon and AdamW do, and take no turns.
  bool one_backward = false;
  /// Becomes the `max_grad_norm` of every optimizer.
  std::optional<double> max_grad_norm = {};
  /// A factor on every optimizer's learning rates. They are as before once a fit has ended.
  std::optional<optim::Curve> schedule = {};
  /// Is told the monitored metric after each validation. Its `maximize` is the monitor's.
  std::optional<optim::Plateau> plateau = {};

  /// Steps between validations; unset, one follows each epoch. One always ends a fit.
  std::optional<int64_t> validate_every = {};
  /// Chooses the best checkpoint. None is kept with an empty name, or by default where there is no
  /// one "val_loss": several optimizers have "val_loss_0" and so on.
  Monitor monitor = {};

  /// For checkpoints, metrics and a picture of the loss. A fit resumes from what it finds there.
  /// Empty, nothing is written. It may start with `~` or `file://`. One job uses it at a time.
  std::filesystem::path folder = {};
  int64_t checkpoint_every = 1000;
  /// How many checkpoints stay, beside the best.
  int64_t keep = 2;
  /// Whether a resume reads some of the run's batches again, and refuses other samples.
  bool compare_samples = true;

  /// Steps between reports. A report has the means since the last.
  int64_t log_every = 50;
  /// Whether rank 0 shows progress on standard output: a bar on a terminal, else a line a report.
  bool progress = true;
  /// What a loss counts, for the rate that is shown and logged: "samples_per_second".
  std::string count_name = "samples";

  std::vector<std::shared_ptr<Callback>> callbacks = {};
  /// Off, checkpoints leave out the weights that are frozen when the fit starts, for as long as
  /// those keep their values. A resume checks that the model has the same.
  bool save_frozen = true;
};

}  // namespace shardine
