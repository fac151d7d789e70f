#include "optim/state.h"

#include "base/text.h"
#include "device/memory.h"
#include "optim/aten/codec.h"
#include "optim/cpu/fused.h"
#include "optim/grid/executor.h"
#include "optim/state_spec.h"

#include <ATen/ops/scalar_tensor.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

namespace shardine::detail {
namespace {

using Form = StateSpec::Form;

/// float32 as in torch, unless the program computes in float64 by default.
at::Tensor host_scalar(double value) {
  const PlainTensorScope plain;
  return at::scalar_tensor(
      value, c10::get_default_dtype_as_scalartype() == at::kDouble ? at::kDouble : at::kFloat);
}

/// The master of each parameter. Optimizers over the same parameter share one, or each would round
/// away the small updates of the other.
class Masters {
 public:
  static Masters& instance() {
    static Masters masters;
    return masters;
  }

  /// The registered master of `param`; failing that, `own` becomes it.
  at::Tensor share(const at::Tensor& param, const at::Tensor& own) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = pairs_.find(param.unsafeGetTensorImpl()); found != pairs_.end()) {
      if (auto impl = found->second.master.lock()) {
        if (at::Tensor master(std::move(impl));
            master.device() == param.device() && master.sizes() == param.sizes()) {
          return master;
        }
      }
    }
    if (pairs_.size() >= 2 * size_after_sweep_) {
      std::erase_if(pairs_, [](const auto& entry) { return entry.second.master.expired(); });
      size_after_sweep_ = pairs_.size() + 1;
    }
    const c10::InferenceMode no_inference(false);
    const at::Tensor master =
        own.defined() ? own : new_like(param, at::kFloat).copy_(param.detach());
    pairs_.insert_or_assign(param.unsafeGetTensorImpl(),
                            Pair{Weak(param.getIntrusivePtr()), Weak(master.getIntrusivePtr())});
    return master;
  }

  void forget(const at::Tensor& param) {
    const std::scoped_lock lock(mutex_);
    pairs_.erase(param.unsafeGetTensorImpl());
  }

 private:
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  struct Pair {
    Weak param;  ///< keeps the address from being used again
    Weak master;
  };

  std::mutex mutex_;
  std::unordered_map<const c10::TensorImpl*, Pair> pairs_;
  size_t size_after_sweep_ = 1;
};

/// State that a step under inference_mode makes must still be writable after it.
void renew(Entry& entry, Borrowed& slot, const auto& make) {
  const c10::InferenceMode no_inference(false);
  slot = Borrowed::owned(make());
  entry.has_new_tensors = true;
}

bool is_stored_like(const at::Tensor& state, const at::Tensor& param, at::ScalarType dtype) {
  return state.device() == param.device() && state.scalar_type() == dtype && !state.is_sparse() &&
         (!has_grid_kernel(param) || have_same_layout(state, param));
}

bool is_host_scalar(const at::Tensor& scalar) {
  return scalar.defined() && has_kernel(scalar) &&
         (scalar.scalar_type() == at::kFloat || scalar.scalar_type() == at::kDouble);
}

void follow_parameter(Entry& entry, Borrowed& slot, at::ScalarType dtype) {
  if (slot->defined() && !is_stored_like(*slot, *entry.param, dtype)) {
    renew(entry, slot, [&] { return new_like(*entry.param, dtype).copy_(slot->to_dense()); });
  }
}

void keep_on_host(Entry& entry, Borrowed& slot, double initial) {
  if (!is_host_scalar(*slot)) {
    renew(entry, slot,
          [&] { return host_scalar(slot->defined() ? slot->item<double>() : initial); });
  }
}

/// One slot of a parameter's state: its values, or its codes and their scales, or nothing.
struct Slot {
  at::Tensor values;
  at::Tensor codes = {};
  at::Tensor scales = {};  ///< this rank's
};

/// On the parameter's device, and pinned if that is.
at::Tensor new_beside(const at::Tensor& param, at::IntArrayRef shape, at::ScalarType dtype) {
  return new_like(param.new_empty(shape, param.options().dtype(dtype)), dtype);
}

bool is_stored_as(const Slot& slot, const StateSpec& spec, const at::Tensor& param) {
  const auto is_beside = [&](const at::Tensor& tensor, at::ScalarType dtype) {
    return tensor.defined() && tensor.device() == param.device() && tensor.scalar_type() == dtype &&
           tensor.is_contiguous();
  };
  if (spec.form == Form::kCodes) {
    return is_beside(slot.codes, spec.dtype) && is_beside(slot.scales, at::kFloat) &&
           slot.scales.nbytes() == slot.scales.storage().nbytes();
  }
  return spec.form == Form::kFactor
             ? is_beside(slot.values, spec.dtype)
             : slot.values.defined() && is_stored_like(slot.values, param, spec.dtype);
}

/// A new slot in that form, with the values of `from`, or with `fill` if that has none.
Slot converted(const Slot& from, const StateSpec& spec, const at::Tensor& param, double fill) {
  const c10::InferenceMode no_inference(false);
  if (spec.form != Form::kCodes) {
    const at::Tensor values = spec.form == Form::kFactor
                                  ? new_beside(param, spec.factor_shape, spec.dtype)
                                  : new_like(param, spec.dtype);
    if (from.codes.defined() || from.values.defined()) {
      return {values.copy_(from.codes.defined()
                               ? decoded(from.codes, from.scales.to(from.codes.device()))
                               : from.values.to_dense())};
    }
    return {values.fill_(param.is_complex() ? at::Scalar(c10::complex<double>(fill, fill))
                                            : at::Scalar(fill))};
  }
  Slot slot{.values = {},
            .codes = new_beside(param, param.sizes(), spec.dtype).zero_(),
            .scales = new_beside(param, shape_of_scales(param), at::kFloat).zero_()};
  if (from.codes.defined()) {
    slot.codes.copy_(from.codes);
    slot.scales.copy_(from.scales);
  } else if (from.values.defined()) {
    encode(from.values.to_dense(), slot.codes, slot.scales);
  }
  return slot;
}

/// Returns whether it had to be made from nothing.
bool complete_slot(const RuleRow& rule, const Plan& plan, size_t i, Entry& entry) {
  const StateSpec spec = StateSpec::of(rule, plan, i, *entry.param, entry.spec);
  Slot slot{*entry.state[i], *entry.codes[i]};
  if (slot.codes.defined()) {
    slot.scales = own_scales(*entry.scales[i], slot.codes, entry.spec);
  }
  const bool is_new = spec.form != Form::kNone && !slot.values.defined() && !slot.codes.defined();
  if (spec.form == Form::kNone) {
    slot = {};
  } else if (!is_stored_as(slot, spec, *entry.param)) {
    slot = converted(slot, spec, *entry.param, plan.initial.state[i].value_or(0));
    entry.has_new_tensors = true;
  }
  const bool has_codes = spec.form == Form::kCodes;
  entry.state[i] = Borrowed::owned(has_codes ? at::Tensor() : std::move(slot.values));
  entry.codes[i] = Borrowed::owned(has_codes ? std::move(slot.codes) : at::Tensor());
  entry.scales[i] = Borrowed::owned(has_codes ? std::move(slot.scales) : at::Tensor());
  return is_new;
}

std::set<std::string> names_of_state(const auto& is_wanted) {
  std::set<std::string> all;
  for (const RuleRow& rule : rule_table()) {
    for (const StateKey& key : state_keys(rule)) {
      if (is_wanted(key)) {
        all.insert(key.name);
      }
    }
  }
  return all;
}

// These say what is wrong with saved state, or nothing.

std::string misfit_of_keys(const RuleRow& rule, const std::array<StateSpec, kMostState>& specs,
                           const NamedState& saved) {
  static const std::set<std::string> of_any_rule = names_of_state([](auto&) { return true; });
  const std::vector<StateKey> keys = state_keys(rule);
  const auto is_optional = [&](const StateKey& key) {
    return key.kind == StateKey::Kind::kMaster ||
           (key.kind == StateKey::Kind::kStep && !rule.traits.counts_steps);
  };
  bool has_stepped = false;
  for (const auto& item : saved) {
    const auto key = std::ranges::find(keys, item.first, &StateKey::name);
    if (key == keys.end() && of_any_rule.contains(item.first)) {
      return c10::str("has '", item.first, "', which this optimizer does not keep");
    }
    has_stepped = has_stepped || (key != keys.end() && !is_optional(*key));
  }
  for (const StateKey& key : keys) {
    const bool is_slot = key.kind == StateKey::Kind::kTensor || key.kind == StateKey::Kind::kFactor;
    const bool is_needed = is_slot ? specs.at(key.index).form != Form::kNone &&
                                         !saved.contains(key.name + kCodesSuffix)
                                   : key.is_number() && !is_optional(key);
    if (has_stepped && is_needed && !saved.contains(key.name)) {
      return c10::str("lacks '", key.name, "'");
    }
  }
  return {};
}

std::string misfit_of_tensor(const StateKey& key, const at::Tensor& tensor, const at::Tensor& param,
                             const StateSpec& spec) {
  if (!tensor.defined()) {
    return c10::str("has an undefined '", key.name, "'");
  }
  const at::IntArrayRef shape =
      key.is_shaped() ? param.sizes() : at::IntArrayRef(spec.factor_shape);
  if (key.is_number() ? tensor.numel() != 1
                      : key.kind != StateKey::Kind::kScales && tensor.sizes() != shape) {
    return c10::str("has '", key.name, "' of shape ", tensor.sizes(), ", expected ",
                    key.is_number() ? at::IntArrayRef() : shape);
  }
  if (tensor.is_complex() != (key.is_shaped() && param.is_complex())) {
    return c10::str("has '", key.name, "' of dtype ", tensor.scalar_type(), ", for a parameter of ",
                    param.scalar_type());
  }
  if (key.kind == StateKey::Kind::kStep && !(tensor.item<double>() >= 0)) {
    return c10::str("has ", tensor.item<double>(), " for '", key.name, "'");
  }
  return {};
}

}  // namespace

Borrowed& StateKey::in(Entry& entry) const {
  switch (kind) {
    case Kind::kTensor:
    case Kind::kFactor:
      return entry.state[index];
    case Kind::kCodes:
      return entry.codes[index];
    case Kind::kScales:
      return entry.scales[index];
    case Kind::kMaster:
      return entry.master;
    case Kind::kStep:
      return entry.step;
    default:
      return entry.scalars[index];
  }
}

bool StateKey::is_superseded_in(const Entry& entry) const {
  return kind == Kind::kTensor
             ? entry.codes[index]->defined()
             : (kind == Kind::kCodes || kind == Kind::kScales) && entry.state[index]->defined();
}

std::vector<StateKey> state_keys(const RuleRow& rule) {
  using optim::rules::Content;
  using Kind = StateKey::Kind;
  const optim::rules::Traits& traits = rule.traits;
  std::vector<StateKey> keys;
  if (traits.counts_steps) {
    keys.push_back({"step", Kind::kStep});
  }
  for (size_t i = 0; i < kMostScalars && traits.scalars[i] != nullptr; ++i) {
    keys.push_back({traits.scalars[i], Kind::kScalar, i});
  }
  for (size_t i = 0; i < kMostState && traits.state[i] != nullptr; ++i) {
    const bool is_factor =
        traits.contents[i] == Content::kRowFactor || traits.contents[i] == Content::kColumnFactor;
    keys.push_back({traits.state[i], is_factor ? Kind::kFactor : Kind::kTensor, i});
  }
  keys.push_back({"master", Kind::kMaster});
  if (!traits.counts_steps) {
    keys.push_back({"step", Kind::kStep});
  }
  for (size_t i = 0; i < kMostState; ++i) {
    if (traits.contents[i] == Content::kMean || traits.contents[i] == Content::kSquares) {
      keys.push_back({c10::str(traits.state[i], kCodesSuffix), Kind::kCodes, i});
      keys.push_back({c10::str(traits.state[i], kScalesSuffix), Kind::kScales, i});
    }
  }
  return keys;
}

const std::set<std::string>& scalar_state_names() {
  static const auto names = names_of_state([](const StateKey& key) { return key.is_number(); });
  return names;
}

const std::set<std::string>& factor_state_names() {
  static const auto names =
      names_of_state([](const StateKey& key) { return key.kind == StateKey::Kind::kFactor; });
  return names;
}

bool complete_state(const RuleRow& rule, const Plan& plan, Entry& entry) {
  const at::Tensor& param = *entry.param;
  bool is_new = false;
  for (size_t i = 0; i < kMostState; ++i) {
    is_new = complete_slot(rule, plan, i, entry) || is_new;
  }
  if (needs_master(plan, param)) {
    follow_parameter(entry, entry.master, at::kFloat);
    if (at::Tensor master = Masters::instance().share(param, *entry.master);
        !master.is_same(*entry.master)) {
      renew(entry, entry.master, [&] { return std::move(master); });
    }
  } else {
    entry.master = Borrowed();
  }
  if (counts_steps(rule, plan) || entry.step->defined()) {
    keep_on_host(entry, entry.step, 0);
  }
  for (size_t i = 0; i < kMostScalars && rule.traits.scalars[i] != nullptr; ++i) {
    keep_on_host(entry, entry.scalars[i], plan.initial.scalars[i]);
  }
  return is_new;
}

bool is_state_complete(const RuleRow& rule, const Plan& plan, const Entry& entry) {
  const at::Tensor& param = *entry.param;
  bool is_complete =
      !needs_master(plan, param) && !entry.master->defined() && !plan.state_dtype &&
      !needs_spec(rule, plan) &&
      (rule.traits.counts_steps ? is_host_scalar(*entry.step) : !entry.step->defined());
  for (size_t i = 0; i < kMostState; ++i) {
    const at::Tensor& state = *entry.state[i];
    is_complete = is_complete && !entry.codes[i]->defined() &&
                  state.defined() == plan.initial.state[i].has_value() &&
                  (!state.defined() || is_stored_like(state, param, param.scalar_type()));
  }
  for (size_t i = 0; i < kMostScalars && rule.traits.scalars[i] != nullptr; ++i) {
    is_complete = is_complete && is_host_scalar(*entry.scalars[i]);
  }
  return is_complete;
}

NamedState fitted_state(const RuleRow& rule, const Plan& plan, const std::string& name,
                        const at::Tensor& param, const ShardSpec* spec, const NamedState& saved,
                        bool keeps_tensors) {
  const auto refuse_if = [&](const std::string& why) {
    if (!why.empty()) {
      throw std::invalid_argument(
          error_text("optim", rule.traits.name, ": the saved state of ", name, " ", why,
                     ". Nothing was loaded. Load the state of the same kind of optimizer, over ",
                     "the same parameters in the same order."));
    }
  };
  std::array<StateSpec, kMostState> specs;
  for (size_t i = 0; i < kMostState; ++i) {
    specs[i] = StateSpec::of(rule, plan, i, param, spec);
  }
  refuse_if(misfit_of_keys(rule, specs, saved));
  if (const std::string why = objection_to_parameter(rule, plan, param, spec);
      !why.empty() && !saved.empty()) {
    throw std::invalid_argument(
        error_text("optim", rule.traits.name, ": ", name, " ", why, ". Nothing was loaded."));
  }
  const c10::InferenceMode no_inference(false);
  NamedState fitted;
  Entry found;
  for (const StateKey& key : state_keys(rule)) {
    if (const auto tensor = saved.find(key.name); tensor != saved.end()) {
      refuse_if(misfit_of_tensor(key, tensor->second, param, specs.at(key.index)));
      key.in(found) = Borrowed::owned(tensor->second.detach());
      if (key.is_number()) {
        fitted[key.name] = host_scalar(tensor->second.item<double>());
      }
    }
  }
  const auto fit = [&](const Slot& slot, const StateSpec& wanted) {
    const bool is_kept =
        keeps_tensors && is_stored_as(slot, wanted, param) &&
        (wanted.form != Form::kLikeParameter || have_same_layout(slot.values, param));
    return is_kept ? slot : converted(slot, wanted, param, 0);
  };
  if (found.master->defined() && needs_master(plan, param)) {
    fitted["master"] = fit({*found.master}, {Form::kLikeParameter, at::kFloat}).values;
  }
  for (size_t i = 0; i < kMostState; ++i) {
    Slot slot{*found.state[i], *found.codes[i]};
    if (slot.codes.defined()) {
      refuse_if(objection_to_codes(rule, i, slot.codes, *found.scales[i], spec));
      slot = {{}, slot.codes, own_scales(*found.scales[i], slot.codes, spec)};
    }
    if (slot.values.defined() || slot.codes.defined()) {
      slot = fit(slot, specs[i]);  // one that the options do without is kept too, as in torch
      const std::string key = rule.traits.state[i];
      fitted.insert({{key, slot.values},
                     {key + kCodesSuffix, slot.codes},
                     {key + kScalesSuffix, slot.scales}});
    }
  }
  std::erase_if(fitted, [](const auto& item) { return !item.second.defined(); });
  return fitted;
}

void forget_master(const at::Tensor& param) { Masters::instance().forget(param); }

}  // namespace shardine::detail
