#include "train/session.h"

#include "checkpoint/item.h"
#include "comm/exchanges.h"
#include "device/memory.h"
#include "device/random_state.h"
#include "device/streams.h"
#include "frontend/saving/state_access.h"

#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

namespace shardine::detail {
namespace {

/// Evaluation mode while it lives. Afterwards each module has its own mode again.
class EvaluationMode {
 public:
  explicit EvaluationMode(torch::nn::Module& root) {
    note(root);
    root.eval();
  }
  EvaluationMode(const EvaluationMode&) = delete;
  EvaluationMode& operator=(const EvaluationMode&) = delete;
  ~EvaluationMode() {
    for (const auto& [module, was_training] : modes_) {  // parents first
      if (module->is_training() != was_training) {
        module->train(was_training);
      }
    }
  }

 private:
  void note(torch::nn::Module& module) {
    modes_.emplace_back(&module, module.is_training());
    for (const auto& child : module.children()) {
      note(*child);
    }
  }

  std::vector<std::pair<torch::nn::Module*, bool>> modes_;
};

/// Room for `needed` rows like `rows`, with those that `all` has.
at::Tensor with_room(const at::Tensor& all, const at::Tensor& rows, int64_t needed) {
  std::vector<int64_t> shape = rows.sizes().vec();
  if (all.defined() &&
      (all.sizes().slice(1) != rows.sizes().slice(1) || all.dtype() != rows.dtype())) {
    throw std::invalid_argument(
        error_text("predict", "batches gave rows of different shapes or dtypes. Pad them."));
  }
  shape[0] = all.defined() ? std::max(needed, 2 * all.size(0)) : needed;
  if (!all.defined()) {
    return at::empty(shape, rows.scalar_type());
  }
  return needed <= all.size(0) ? all : all.resize_(shape);
}

}  // namespace

void require_alike(Communicator& communicator, const char* what, const std::string& lines) {
  const Difference difference =
      first_difference(communicator.agree({"fit", what, {}, Site::Kind::kIndependent}, lines));
  if (difference.rank != 0) {
    communicator.refuse(error_text("fit", what, " differ: rank 0 has ", difference.first,
                                   " where rank ", difference.rank, " has ", difference.theirs,
                                   ". Pass the same on every rank."));
  }
}

const ShardOptions& checked_options(const TrainerOptions& options, const Group& world) {
  std::string lines;
  world.communicator().prepare({"fit", "the Trainer's options"}, [&] {
    for (const auto& [name, value] :
         std::initializer_list<std::pair<const char*, std::optional<int64_t>>>{
             {"steps", options.steps},
             {"epochs", options.epochs},
             {"accumulate", options.accumulate},
             {"validate_every", options.validate_every},
             {"checkpoint_every", options.checkpoint_every},
             {"keep", options.keep},
             {"log_every", options.log_every}}) {
      require("fit", value.value_or(1) >= 1, c10::str(name, " must be at least 1").c_str(),
              static_cast<double>(value.value_or(1)));
      lines += c10::str(name, "=", value ? std::to_string(*value) : "unset", "\n");
    }
    require("fit", options.max_grad_norm.value_or(0) >= 0, "max_grad_norm must not be negative",
            options.max_grad_norm.value_or(0));
    require("fit", std::ranges::count(options.callbacks, nullptr) == 0, "no callback may be null",
            0);
    const GradScaler checked(options.scaler);
    lines += c10::str("precision ", static_cast<int>(options.precision),
                      "\nmax_grad_norm=", options.max_grad_norm.value_or(INFINITY), "\nfolder '",
                      options.folder.string(), "'\n", options.callbacks.size(),
                      " callbacks\nsave_frozen=", options.save_frozen, "\n");
  });
  require_alike(world.communicator(), "the Trainer's options", lines);
  return options.shard;
}

void run_session(const Setting& setting, const std::vector<optim::Optimizer*>& optimizers,
                 bool is_training, c10::function_ref<void()> work) {
  const auto drop_gradients = [&] {
    for (optim::Optimizer* optimizer : optimizers) {
      optimizer->zero_grad();
    }
  };
  const auto tear_down = [&] {
    drop_gradients();
    setting.model.to(at::kCPU);
    for (optim::Optimizer* optimizer : optimizers) {
      optimizer->move_state_to_host();
    }
  };
  Communicator& communicator = setting.model.group().communicator();
  const uint64_t errors_before = communicator.shared_errors();
  try {
    drop_gradients();
    setting.model.to(setting.options.shard.device);
    // A part that the user has put in evaluation mode, such as a frozen batch norm, stays so.
    if (is_training && !setting.module.is_training()) {
      setting.module.train();
    }
    work();
    communicator.agree({"fit", "the end of the Trainer's work"});
  } catch (const std::exception& error) {
    if (communicator.shared_errors() == errors_before) {
      communicator.fail({"fit", "the Trainer"}, summary_of(error));
    }
    try {
      setting.model.set_requires_gradient_sync(true);
      StateAccess::discard_unreduced(setting.model);
      tear_down();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first error says more
    }
    throw;
  }
  tear_down();
}

std::optional<Metrics> run_validation(const Setting& setting, Feed& feed, Stepper& stepper,
                                      c10::function_ref<bool()> is_cut_short) {
  const EvaluationMode mode(setting.module);
  const RandomStateGuard keep_random(accelerator_in_use());
  const auto keep_means =
      c10::make_scope_exit([&stepper, of_training = std::exchange(stepper.means(), {})] {
        stepper.means() = of_training;
      });
  for (feed.seek({}); feed.position().epoch == 0;) {
    if (is_cut_short()) {
      return std::nullopt;
    }
    stepper.evaluate(feed.next({}));
  }
  return stepper.means().take(setting.model.group(), "val_");
}

Metrics validate_task(const Setting& setting, const Task& task) {
  Metrics metrics;
  run_session(setting, {}, /*is_training=*/false, [&] {
    Stepper stepper(setting, {});
    const auto feed = Feed::of(setting, task, /*is_training=*/false);
    metrics = run_validation(setting, *feed, stepper, [] { return false; }).value_or(Metrics());
  });
  return metrics;
}

at::Tensor predict_task(const Setting& setting, const Task& task) {
  at::Tensor all;
  run_session(setting, {}, /*is_training=*/false, [&] {
    const EvaluationMode mode(setting.module);
    Stepper stepper(setting, {});
    const auto feed = Feed::of(setting, task, /*is_training=*/false);
    int64_t taken = 0;
    for (feed->seek({}); feed->position().epoch == 0;) {
      const Share share = feed->next({});
      const at::Tensor rows = std::get<at::Tensor>(stepper.infer(share));
      if (!rows.defined() || rows.dim() == 0 ||
          (share.samples > 0 && rows.size(0) != share.samples)) {
        throw std::invalid_argument(error_text(
            "predict", "a batch of ", share.samples, " samples gave shape ",
            rows.defined() ? rows.sizes() : at::IntArrayRef(), ". Return a row for each."));
      }
      all = with_room(all, rows, std::max(task.size, taken + share.all_samples));
      const at::Tensor own = host_copy(rows.narrow(0, 0, share.samples));
      char* next = static_cast<char*>(all.narrow(0, taken, share.all_samples).mutable_data_ptr());
      for (const std::string& bytes : setting.model.group().communicator().agree(
               {"predict", "predictions of " + describe(all.sizes(), all.scalar_type())},
               std::string(bytes_in(own)))) {
        next = std::ranges::copy(bytes, next).out;
      }
      taken += share.all_samples;
    }
    all = all.narrow(0, 0, taken);
  });
  return all;
}

}  // namespace shardine::detail
