#include "train/stepper.h"

#include "comm/communicator.h"
#include "frontend/saving/state_access.h"
#include "optim/gradients.h"
#include "train/run_record.h"

#include <shardine/autocast.h>

#include <ATen/autocast_mode.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ScopeExit.h>

#include <cmath>
#include <unordered_set>

namespace shardine {
namespace detail {
namespace {

GradScalerOptions scaler_options(const TrainerOptions& options) {
  GradScalerOptions scaler = options.scaler;
  scaler.enabled = scaler.enabled && (options.precision == Precision::kFp16Mixed ||
                                      options.shard.mp_policy.param_dtype == at::kHalf);
  return scaler;
}

void check_scalar(const at::Tensor& value, const std::string& name) {
  if (!value.defined() || value.numel() != 1) {
    throw std::invalid_argument(error_text(
        "fit", "'", name, "' must be one number, got ",
        value.defined() ? c10::str("shape ", value.sizes()) : "none", ". Take its mean."));
  }
}

double checked_count(double count, const std::string& name) {
  if (!(count >= 0 && std::isfinite(count))) {
    throw std::invalid_argument(
        error_text("fit", "the count of '", name, "' must not be negative, got ", count, "."));
  }
  return count;
}

/// Freezes the parameters that only the other optimizers have, and returns them.
std::vector<at::Tensor> freeze_others(const std::vector<optim::Optimizer*>& optimizers,
                                      size_t turn) {
  std::vector<at::Tensor> frozen;
  std::unordered_set<const c10::TensorImpl*> own;
  for (const Shard& shard : optimizers[turn]->parameters()) {
    own.insert(shard.local().unsafeGetTensorImpl());
  }
  for (const optim::Optimizer* optimizer : optimizers) {
    for (const Shard& shard : optimizer->parameters()) {
      if (shard.local().requires_grad() && !own.contains(shard.local().unsafeGetTensorImpl())) {
        frozen.push_back(shard.local().set_requires_grad(false));
      }
    }
  }
  return frozen;
}

}  // namespace

Stepper::Stepper(const Setting& setting, std::vector<optim::Optimizer*> optimizers)
    : setting_(setting),
      optimizers_(std::move(optimizers)),
      scaler_(scaler_options(setting.options)) {}

StepResult Stepper::call(const Share& share) {
  const TrainerOptions& options = setting_.options;
  std::optional<Autocast> autocast;
  if (options.precision != Precision::kAsBuilt) {
    autocast.emplace(options.shard.device.type(),
                     options.precision == Precision::kFp16Mixed ? at::kHalf : at::kBFloat16);
  }
  const c10::AutoGradMode grad_mode(is_training_);
  share_ = &share;
  Step step(*this);
  return share.run(step);
}

size_t Stepper::turn_count() const {
  return setting_.options.one_backward ? 1 : std::max<size_t>(optimizers_.size(), 1);
}

std::span<optim::Optimizer* const> Stepper::active_optimizers() const {
  const std::span all(optimizers_);
  return is_manual_ || turn_count() == 1 ? all : all.subspan(turn_, 1);
}

bool Stepper::steps_in_backward() const {
  return std::ranges::any_of(active_optimizers(), &optim::Optimizer::steps_in_backward);
}

std::string Stepper::name_of_loss(size_t turn) const {
  return turn_count() > 1 ? c10::str("loss_", turn) : "loss";
}

Stepper::Logged Stepper::loss_of(const StepResult& result) const {
  const std::string name = name_of_loss(turn_);
  const auto samples = static_cast<double>(share_->samples);
  Logged loss{name, {}, samples, samples};
  if (const auto* summed_loss = std::get_if<SummedLoss>(&result)) {
    loss = {name, summed_loss->sum, samples > 0 ? 1.0 : 0.0,
            samples > 0 ? checked_count(summed_loss->count, name) : 0};
  } else {
    loss.value = std::get<at::Tensor>(result);
  }
  check_scalar(loss.value, name);
  const auto is_a_loss = [&](const Logged& logged) {
    for (size_t turn = 0; logged.is_users && turn < turn_count(); ++turn) {
      if (logged.name == name_of_loss(turn)) {
        return true;
      }
    }
    return false;
  };
  if (const auto clash = std::ranges::find_if(logged_, is_a_loss); clash != logged_.end()) {
    throw std::invalid_argument(error_text("fit", "the step logs '", clash->name,
                                           "', which is the Trainer's name for the loss that the "
                                           "step returns. Log it under another name."));
  }
  return loss;
}

void Stepper::backward(const at::Tensor& loss, double weight, bool retain_graph) {
  const Autocast off(setting_.options.shard.device.type(), at::kHalf, /*enabled=*/false);
  const c10::AutoGradMode grad_mode(true);
  unchecked_losses_.push_back(loss.detach());
  if (steps_in_backward()) {
    check_losses();
  }
  // The scale first, since in fp16 a small weight could round to nothing.
  const at::Tensor scaled = scaler_.scale(loss);
  (weight == 1 ? scaled : scaled * weight).backward({}, retain_graph);
}

void Stepper::check_losses() {
  for (const Logged& logged : std::exchange(logged_, {})) {
    means_.add(logged.name, logged.value.item<double>() * logged.factor, logged.count);
  }
  std::optional<double> not_finite;
  for (const at::Tensor& loss : std::exchange(unchecked_losses_, {})) {
    if (const auto value = loss.item<double>(); !std::isfinite(value)) {
      not_finite = value;
    }
  }
  if (!is_training_) {
    return;
  }
  Communicator& communicator = setting_.model.group().communicator();
  const auto losses = communicator.agree({"fit", "the check of a step's loss"}, not_finite);
  for (size_t rank = 0; rank < losses.size(); ++rank) {
    if (const std::optional<double>& loss = losses[rank]) {
      communicator.refuse(error_text("fit", "the loss is ", std::isnan(*loss) ? "NaN" : "infinite",
                                     " on rank ", rank, " in step ", number_,
                                     ". It has changed no weight and no checkpoint. Check the "
                                     "data, or lower the learning rate. ",
                                     kResumeKeepsRate));
    }
  }
}

bool Stepper::update(optim::Optimizer& optimizer) {
  const Autocast off(setting_.options.shard.device.type(), at::kHalf, /*enabled=*/false);
  if (measures_norms_ && !optimizer.steps_in_backward()) {
    measure_norm(optimizer);
  }
  bool has_stepped = false;
  if (stepped_.insert(&optimizer).second || !scaler_.is_enabled()) {
    has_stepped = scaler_.step(optimizer);
  } else {
    // A scaler takes an optimizer once between updates, and the scale must hold for the whole
    // batch.
    has_stepped = GradScaler({.init_scale = scaler_.get_scale()}).step(optimizer);
    has_overflow_in_repeat_ = has_overflow_in_repeat_ || !has_stepped;
  }
  optimizer.zero_grad();
  at::autocast::clear_cache();  // of casts of the old weights
  return has_stepped;
}

void Stepper::measure_norm(const optim::Optimizer& optimizer) {
  const std::vector<Shard> parameters = optimizer.parameters();
  const double norm = Gradients(parameters).norm(2).item<double>() / scaler_.get_scale();
  const auto index = std::ranges::find(optimizers_, &optimizer) - optimizers_.begin();
  if (std::isfinite(norm) || !scaler_.is_enabled()) {  // else the step is skipped
    norms_[optimizers_.size() > 1 ? c10::str("grad_norm_", index) : "grad_norm"] = norm;
  }
}

void Stepper::update_scale() {
  GradScaler::StateDict backed_off = scaler_.state_dict();
  if (!std::exchange(stepped_, {}).empty()) {
    scaler_.update();
  }
  if (std::exchange(has_overflow_in_repeat_, false)) {
    backed_off.scale *= backed_off.backoff_factor;
    backed_off.growth_tracker = 0;
    scaler_.load_state_dict(backed_off);
  }
}

double Stepper::take_turn(std::span<const Share> shares) {
  const ShardedModel& model = setting_.model;
  const auto thaw = c10::make_scope_exit(
      [frozen = turn_count() > 1 ? freeze_others(optimizers_, turn_) : std::vector<at::Tensor>()] {
        for (const at::Tensor& parameter : frozen) {
          parameter.set_requires_grad(true);
        }
      });
  const Strategy strategy = setting_.options.shard.strategy;
  const bool keeps_full_gradients =
      strategy == Strategy::kDdp || strategy == Strategy::kZero1 || steps_in_backward();
  double expected = 0;
  double total = 0;
  for (const Share& share : shares) {
    if (keeps_full_gradients && setting_.options.accumulate > 1) {
      model.set_requires_gradient_sync(&share == &shares.back());
    }
    Logged loss = loss_of(call(share));
    const double count = summed(model.group(), "the count of a batch", {loss.count})[0];
    total += count;
    expected = expected > 0 ? expected : count * static_cast<double>(shares.size());
    for (optim::Optimizer* optimizer : active_optimizers()) {
      optimizer->scale_next_backward(total > 0 ? expected / total : 1);
    }
    if (total == 0 && &share == &shares.back() && steps_in_backward()) {
      StateAccess::discard_unreduced(model);  // that backward would step
    } else {
      backward(loss.value, loss.count > 0 ? loss.factor * model.group().size() / expected : 0,
               false);
    }
    loss.value = loss.value.detach();
    logged_.push_back(std::move(loss));
  }
  check_losses();
  update_all(total > 0 ? std::optional(expected / total) : std::nullopt);
  return total;
}

void Stepper::update_all(std::optional<double> correction) {
  for (optim::Optimizer* optimizer : active_optimizers()) {
    if (correction && *correction != 1) {
      const std::vector<Shard> parameters = optimizer->parameters();
      Gradients(parameters).scale(at::scalar_tensor(*correction, at::kDouble));
    }
    if (correction) {
      update(*optimizer);
    } else {
      optimizer->zero_grad();
    }
  }
}

double Stepper::train(int64_t number, std::span<const Share> shares, bool is_manual) {
  is_training_ = true;
  is_manual_ = is_manual;
  number_ = number;
  auto count = static_cast<double>(shares[0].all_samples);
  if (is_manual) {
    turn_ = 0;
    call(shares[0]);
    check_losses();
  }
  for (turn_ = 0; !is_manual && turn_ < turn_count(); ++turn_) {
    count = take_turn(shares);
  }
  update_scale();
  measures_norms_ = false;
  return count;
}

StepResult Stepper::infer(const Share& share) {
  is_training_ = false;
  return call(share);
}

void Stepper::evaluate(const Share& share) {
  for (turn_ = 0; turn_ < turn_count(); ++turn_) {
    const StepResult result = infer(share);
    if (std::holds_alternative<std::monostate>(result)) {
      break;
    }
    logged_.push_back(loss_of(result));
  }
  check_losses();
}

void Stepper::require_manual(const char* method) const {
  if (!is_training_ || !is_manual_) {
    throw Error(error_text("fit", "Step::", method,
                           " is for a step function that returns nothing, ",
                           "and only while Step::is_training()."));
  }
}

}  // namespace detail

bool Step::is_training() const { return stepper_->is_training_; }

size_t Step::turn() const { return stepper_->turn_; }

void Step::log(const std::string& name, double mean, std::optional<double> count) const {
  log(name, at::scalar_tensor(mean, at::kDouble), count);
}

void Step::log(const std::string& name, const at::Tensor& mean, std::optional<double> count) const {
  detail::check_scalar(mean, name);
  const auto samples = static_cast<double>(stepper_->share_->samples);
  const double weight = samples > 0 ? detail::checked_count(count.value_or(samples), name) : 0;
  stepper_->logged_.push_back({name, mean.detach().clone(), weight, weight, /*is_users=*/true});
}

void Step::backward(const at::Tensor& loss, bool retain_graph) const {
  stepper_->require_manual("backward");
  detail::check_scalar(loss, "loss");
  const detail::Share& share = *stepper_->share_;
  const int64_t as_if_even = share.samples * stepper_->setting_.model.group().size();
  stepper_->backward(loss, static_cast<double>(as_if_even) / static_cast<double>(share.all_samples),
                     retain_graph);
}

bool Step::step(optim::Optimizer& optimizer) const {
  stepper_->require_manual("step");
  if (std::ranges::count(stepper_->optimizers_, &optimizer) == 0) {
    throw std::invalid_argument(detail::error_text(
        "fit", "this optimizer was not given to fit, so it would not be saved. Pass all of them."));
  }
  stepper_->check_losses();
  return stepper_->update(optimizer);
}

}  // namespace shardine
