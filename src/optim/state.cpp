#include "optim/state.h"

#include "base/text.h"
#include "device/memory.h"
#include "optim/cpu/fused.h"
#include "optim/grid/executor.h"

#include <ATen/ops/scalar_tensor.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

namespace shardine::detail {
namespace {

bool needs_master(const Plan& plan, const at::Tensor& param) {
  return plan.master_weights &&
         (param.scalar_type() == at::kBFloat16 || param.scalar_type() == at::kHalf);
}

at::ScalarType state_dtype(const Plan& plan, const at::Tensor& param) {
  return needs_master(plan, param) ? at::kFloat : param.scalar_type();
}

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

bool is_state_of_any_rule(const std::string& name) {
  return std::ranges::any_of(rule_table(), [&](const RuleRow& rule) {
    return std::ranges::any_of(state_keys(rule),
                               [&](const StateKey& key) { return name == key.name; });
  });
}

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

// These say what is wrong with saved state, or nothing.

std::string misfit_of_keys(const std::vector<StateKey>& keys, const Plan& plan,
                           const NamedState& saved) {
  bool has_stepped = false;
  for (const auto& item : saved) {
    const auto key = std::ranges::find(keys, item.first, &StateKey::name);
    if (key == keys.end() && is_state_of_any_rule(item.first)) {
      return c10::str("has '", item.first, "', which this optimizer does not keep");
    }
    has_stepped = has_stepped || (key != keys.end() && key->kind != StateKey::Kind::kMaster);
  }
  for (const StateKey& key : keys) {
    const bool is_needed =
        !key.is_shaped() || (key.kind == StateKey::Kind::kTensor && plan.initial.state[key.index]);
    if (has_stepped && is_needed && !saved.contains(key.name)) {
      return c10::str("lacks '", key.name, "'");
    }
  }
  return {};
}

std::string misfit_of_tensor(const StateKey& key, const at::Tensor& tensor,
                             const at::Tensor& param) {
  if (!tensor.defined()) {
    return c10::str("has an undefined '", key.name, "'");
  }
  if (key.is_shaped() ? tensor.sizes() != param.sizes() : tensor.numel() != 1) {
    return c10::str("has '", key.name, "' of shape ", tensor.sizes(), ", expected ",
                    key.is_shaped() ? param.sizes() : at::IntArrayRef());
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
      return entry.state[index];
    case Kind::kMaster:
      return entry.master;
    case Kind::kStep:
      return entry.step;
    default:
      return entry.scalars[index];
  }
}

std::vector<StateKey> state_keys(const RuleRow& rule) {
  std::vector<StateKey> keys;
  if (rule.traits.counts_steps) {
    keys.push_back({"step", StateKey::Kind::kStep});
  }
  for (size_t i = 0; i < kMostScalars && rule.traits.scalars[i] != nullptr; ++i) {
    keys.push_back({rule.traits.scalars[i], StateKey::Kind::kScalar, i});
  }
  for (size_t i = 0; i < kMostState && rule.traits.state[i] != nullptr; ++i) {
    keys.push_back({rule.traits.state[i], StateKey::Kind::kTensor, i});
  }
  keys.push_back({"master", StateKey::Kind::kMaster});
  return keys;
}

const std::set<std::string>& scalar_state_names() {
  static const std::set<std::string> names = [] {
    std::set<std::string> all;
    for (const RuleRow& rule : rule_table()) {
      for (const StateKey& key : state_keys(rule)) {
        if (!key.is_shaped()) {
          all.insert(key.name);
        }
      }
    }
    return all;
  }();
  return names;
}

bool complete_state(const RuleRow& rule, const Plan& plan, Entry& entry) {
  const at::Tensor& param = *entry.param;
  const at::ScalarType dtype = state_dtype(plan, param);
  bool is_new = false;
  for (size_t i = 0; i < kMostState; ++i) {
    const std::optional<double>& fill = plan.initial.state[i];
    if (!fill) {
      entry.state[i] = Borrowed();
    } else if (!entry.state[i]->defined()) {
      const at::Scalar value =
          param.is_complex() ? at::Scalar(c10::complex<double>(*fill, *fill)) : at::Scalar(*fill);
      renew(entry, entry.state[i], [&] { return new_like(param, dtype).fill_(value); });
      is_new = true;
    }
    follow_parameter(entry, entry.state[i], dtype);
  }
  if (needs_master(plan, param)) {
    follow_parameter(entry, entry.master, dtype);
    if (at::Tensor master = Masters::instance().share(param, *entry.master);
        !master.is_same(*entry.master)) {
      renew(entry, entry.master, [&] { return std::move(master); });
    }
  } else {
    entry.master = Borrowed();
  }
  if (rule.traits.counts_steps) {
    keep_on_host(entry, entry.step, 0);
  }
  for (size_t i = 0; i < kMostScalars && rule.traits.scalars[i] != nullptr; ++i) {
    keep_on_host(entry, entry.scalars[i], plan.initial.scalars[i]);
  }
  return is_new;
}

bool is_state_complete(const RuleRow& rule, const Plan& plan, const Entry& entry) {
  const at::Tensor& param = *entry.param;
  bool is_complete = !needs_master(plan, param) && !entry.master->defined() &&
                     (!rule.traits.counts_steps || is_host_scalar(*entry.step));
  for (size_t i = 0; i < kMostState; ++i) {
    const at::Tensor& state = *entry.state[i];
    is_complete = is_complete && state.defined() == plan.initial.state[i].has_value() &&
                  (!state.defined() || is_stored_like(state, param, param.scalar_type()));
  }
  for (size_t i = 0; i < kMostScalars && rule.traits.scalars[i] != nullptr; ++i) {
    is_complete = is_complete && is_host_scalar(*entry.scalars[i]);
  }
  return is_complete;
}

NamedState fitted_state(const RuleRow& rule, const Plan& plan, const std::string& name,
                        const at::Tensor& param, const NamedState& saved, bool keeps_tensors) {
  const auto refuse_if = [&](const std::string& why) {
    if (!why.empty()) {
      throw std::invalid_argument(
          error_text("optim", rule.traits.name, ": the saved state of ", name, " ", why,
                     ". Nothing was loaded. Load the state of the same kind of optimizer, over ",
                     "the same parameters in the same order."));
    }
  };
  const std::vector<StateKey> keys = state_keys(rule);
  refuse_if(misfit_of_keys(keys, plan, saved));
  const c10::InferenceMode no_inference(false);
  NamedState fitted;
  for (const StateKey& key : keys) {
    const auto found = saved.find(key.name);
    if (found == saved.end()) {
      continue;
    }
    const at::Tensor& tensor = found->second;
    refuse_if(misfit_of_tensor(key, tensor, param));
    if (!key.is_shaped()) {
      fitted[key.name] = host_scalar(tensor.item<double>());
    } else if (key.kind == StateKey::Kind::kTensor || needs_master(plan, param)) {
      const at::ScalarType dtype = state_dtype(plan, param);
      const bool is_kept =
          keeps_tensors && is_stored_like(tensor, param, dtype) && have_same_layout(tensor, param);
      fitted[key.name] =
          is_kept ? tensor : new_like(param, dtype).copy_(tensor.detach().to_dense());
    }
  }
  return fitted;
}

void forget_master(const at::Tensor& param) { Masters::instance().forget(param); }

}  // namespace shardine::detail
