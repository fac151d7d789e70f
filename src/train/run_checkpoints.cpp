#include "train/run_checkpoints.h"

#include "checkpoint/reading/opening.h"
#include "comm/communicator.h"
#include "train/callback_states.h"
#include "train/pending_gradients.h"

namespace shardine::detail {
namespace {

/// The optimizers' options and the loss scale's, by a name such as "lr of optimizer 1".
std::map<std::string, std::vector<double>> hyperparameters_of(FitState& fit) {
  std::map<std::string, std::vector<double>> all;
  for (size_t i = 0; i < fit.optimizers.size(); ++i) {
    auto groups = fit.optimizers[i]->state_dict().param_groups;
    for (size_t group = 0; group < groups.size(); ++group) {
      if (!fit.schedules.empty()) {
        groups[group].options["lr"] = {fit.schedules[i].state_dict().base_lrs.at(group)};
      }
      if (fit.setting.options.max_grad_norm) {
        groups[group].options.erase("max_grad_norm");  // the Trainer's is set afterwards
      }
      for (const auto& [name, value] : groups[group].options) {
        all[c10::str(name, groups.size() > 1 ? c10::str(" of group ", group) : "",
                     fit.optimizers.size() > 1 ? c10::str(" of optimizer ", i) : "")] = value;
      }
    }
  }
  if (fit.stepper.scaler().is_enabled()) {
    const GradScaler::StateDict scaler = fit.stepper.scaler().state_dict();
    all["growth_factor"] = {scaler.growth_factor};
    all["backoff_factor"] = {scaler.backoff_factor};
    all["growth_interval"] = {static_cast<double>(scaler.growth_interval)};
  }
  return all;
}

std::string text_of(const std::vector<double>& numbers) {
  std::string text;
  for (const double number : numbers) {
    text += c10::str(text.empty() ? "" : ", ",
                     std::isnan(number) ? "none" : c10::str(std::setprecision(12), number));
  }
  return text;
}

}  // namespace

RunCheckpoints::RunCheckpoints(FitState& fit, Path folder)
    : fit_(fit),
      folder_(std::move(folder)),
      frozen_digest_(options_.save_frozen ? "" : frozen_.digest()) {}

State RunCheckpoints::state(const Stateful& model, FeedPosition& position) {
  State state{{"model", model},
              {"scaler", fit_.stepper.scaler()},
              {"step", fit_.progress.step},
              {"epoch", position.epoch},
              {"trainer.taken", position.taken},
              {"trainer.validated_at", fit_.validated_at},
              {"trainer.data", data_},
              {"trainer.best", fit_.best}};
  if (fit_.feed->split() == nullptr) {
    state.push_back({"trainer.stream", position.stream});
  }
  for (size_t i = 0; i < fit_.optimizers.size(); ++i) {
    const std::string number = fit_.optimizers.size() > 1 ? c10::str(".", i) : "";
    state.push_back({"optimizer" + number, *fit_.optimizers[i]});
    if (!fit_.schedules.empty()) {
      state.push_back({"schedule" + number, fit_.schedules[i]});
    }
  }
  return state;
}

std::optional<Path> RunCheckpoints::resume() {
  const EarlierRun earlier = find_earlier_run(folder_, group_);
  if (earlier.latest.empty()) {
    return std::nullopt;
  }
  const Source source =
      as_error("fit", [&] { return open_checkpoint(local_store(), earlier.latest); });
  std::string data;
  std::string frozen;
  std::vector<int64_t> means;
  State notes{{"trainer.data", data},
              {"trainer.samples", fit_.fingerprint.numbers()},
              {"trainer.means", means},
              {"trainer.frozen", frozen}};
  std::erase_if(notes, [&](const NamedStateful& note) {  // version 0.1.0 wrote only the first
    return note.name != "trainer.data" && !source.manifest().items.contains(note.name);
  });
  load(earlier.latest, notes, {.group = group_});
  check_data(earlier.latest, data);

  const auto asked = hyperparameters_of(fit_);
  FeedPosition position;
  State all = state(model_without(earlier.latest, frozen), position);
  std::vector<std::string> notices =
      add_saved_callback_states(all, options_.callbacks, source.manifest());
  load(earlier.latest, all, {.group = group_});
  load_pending_gradients(earlier.latest, fit_.optimizers, group_);
  fit_.stepper.means().restore(group_, means);
  fit_.feed->seek(position);
  // It may be newer than the checkpoint that the run goes on from.
  if (earlier.has_best) {
    load(best_path(folder_), {{"trainer.best", fit_.best}}, {.group = group_});
  }
  for (const auto& [name, value] : hyperparameters_of(fit_)) {
    if (text_of(value) != text_of(asked.at(name))) {
      notices.push_back(c10::str("the resume keeps the saved ", name, " of ", text_of(value),
                                 ", where the program has ", text_of(asked.at(name)),
                                 ". To change it, set it in a callback's on_start."));
    }
  }
  for (const std::string& notice : group_.rank() == 0 ? notices : std::vector<std::string>()) {
    TORCH_WARN(error_text("fit", notice));
  }
  return earlier.latest;
}

Stateful RunCheckpoints::model_without(const std::string& checkpoint, const std::string& frozen) {
  if (frozen.empty()) {
    return fit_.setting.model;
  }
  if (frozen != (frozen_digest_.empty() ? frozen_.digest() : frozen_digest_)) {
    group_.communicator().refuse(error_text(
        "fit", checkpoint, " leaves out the frozen weights of its run, and this model's ",
        "differ. Load the same weights, in the same dtype, and freeze the same ones."));
  }
  return frozen_.rest_of_model();
}

void RunCheckpoints::check_data(const std::string& checkpoint, const std::string& data) {
  if (data != data_) {
    throw Error(
        error_text("fit", checkpoint, " is of a run on ", data, ", and this one has ", data_, ". ",
                   fit_.feed->split() == nullptr ? "A stream resumes at the same world size. " : "",
                   "Use another folder for other data."));
  }
  if (!options_.compare_samples) {
    fit_.fingerprint.numbers().clear();
  }
  const bool matches = group_.rank() != 0 || fit_.fingerprint.matches();
  if (summed(group_, "the comparison of samples", {matches ? 0.0 : 1.0})[0] > 0) {
    group_.communicator().refuse(
        error_text("fit", checkpoint, " is of a run on other samples, though as many (", data,
                   "). Use another folder for other data, or set compare_samples = false to go "
                   "on with these."));
  }
}

void RunCheckpoints::save_to(const Path& path, std::optional<int64_t> keep) {
  const std::vector<double> samples = group_.communicator().agree(
      {"fit", "the notes on the samples"},
      group_.rank() == 0 ? fit_.fingerprint.numbers() : std::vector<double>())[0];
  const std::vector<int64_t> means = fit_.stepper.means().pool(group_);
  const bool leaves_out = !frozen_digest_.empty() && frozen_.digest() == frozen_digest_;
  FeedPosition position = fit_.feed->position();
  State all = state(leaves_out ? frozen_.rest_of_model() : fit_.setting.model, position);
  all.insert(all.end(), {{"trainer.samples", samples}, {"trainer.means", means}});
  if (leaves_out) {
    all.push_back({"trainer.frozen", frozen_digest_});
  }
  add_callback_states(all, options_.callbacks);
  add_pending_gradients(all, fit_.optimizers);
  save(path, all, {.keep = keep, .group = group_});
}

}  // namespace shardine::detail
