#include <shardine/optim/optimizer.h>

#include "base/text.h"
#include "comm/communicator.h"
#include "comm/step_count.h"
#include "compat/leaves.h"
#include "compat/storage.h"
#include "optim/backward_steps.h"
#include "optim/saved_options.h"
#include "optim/state.h"
#include "optim/state_spec.h"
#include "optim/step.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <unordered_set>

namespace shardine::optim {

using detail::error_text;
using detail::OptionValue;

struct Optimizer::Impl {
  struct Member {
    Shard shard;
    size_t group;
    std::vector<at::Tensor> state;  ///< by index in `keys`
  };

  explicit Impl(std::string_view name)
      : rule(detail::rule_named(name)), keys(detail::state_keys(rule)) {}

  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() {
    for (const std::shared_ptr<Hook>& hook : hooks) {
      if (hook.use_count() > 1) {  // or a later optimizer has taken that parameter
        detail::set_gradient_sink(members[hook->position].shard.local(), nullptr);
      }
    }
  }

  /// Shared with the parameter whose gradient it steps with.
  struct Hook {
    Impl* impl;
    size_t position;
  };

  static std::string name_of(size_t index) { return c10::str("parameter ", index); }

  /// The saved options over the present ones.
  [[nodiscard]] std::vector<double> options_from(const StateDict::ParamGroup& saved,
                                                 std::vector<double> values) const {
    for (const detail::Field& field : rule.fields) {
      const std::string name = field.name;
      const auto found = saved.options.find(name);
      if (found == saved.options.end() || found->second.size() != field.width()) {
        throw std::invalid_argument(
            error_text("optim", rule.traits.name, ": a saved group has no fitting '", name,
                       "'. Nothing was loaded. Load the state of the same kind of optimizer."));
      }
      const double number = found->second[0];
      const bool is_off = std::isnan(number) || (field.is_flag() && number == 0);
      if (!detail::keeps_present_option(name, OptionValue::kSet,
                                        is_off ? OptionValue::kOff : OptionValue::kSet)) {
        std::ranges::copy(found->second, values.begin() + static_cast<ptrdiff_t>(field.offset));
      }
    }
    rule.check_saved(values);
    return values;
  }

  /// Tells each group of several ranks that a step begins on its shards. See Note [Step counts].
  [[nodiscard]] std::vector<detail::StepCount*> begin_step() const {
    std::map<detail::StepCount*, std::vector<const at::Tensor*>> shards;
    for (const Member& member : members) {
      if (const Group& group = member.shard.group();
          group.size() > 1 && member.shard.local().grad().defined()) {
        shards[&group.communicator().steps()].push_back(&member.shard.local());
      }
    }
    std::vector<detail::StepCount*> counts;
    for (const auto& [count, tensors] : shards) {
      counts.emplace_back(count)->begin_step(*tensors[0], tensors);
    }
    return counts;
  }

  const detail::RuleRow& rule;
  std::vector<detail::StateKey> keys;
  std::vector<Member> members;
  std::vector<size_t> group_sizes;
  at::Tensor grad_norm;
  Optimizer* owner = nullptr;
  // See Note [Stepping in backward].
  std::shared_ptr<detail::BackwardSteps> backward_steps;
  std::vector<std::shared_ptr<Hook>> hooks;
  double backward_factor = 1;
  // Kept between steps for their memory.
  std::vector<detail::Entry> entries;
  detail::Gradients gradients;
};

Optimizer::Optimizer(std::string_view rule) : impl_(std::make_unique<Impl>(rule)) {
  impl_->owner = this;
}
Optimizer::Optimizer(Optimizer&& other) noexcept { *this = std::move(other); }
Optimizer& Optimizer::operator=(Optimizer&& other) noexcept {
  impl_ = std::move(other.impl_);
  if (impl_) {
    impl_->owner = this;
  }
  return *this;
}
Optimizer::~Optimizer() = default;

void Optimizer::add_parameters(const Parameters& parameters, std::span<const double> options) {
  impl_->rule.check(options);
  if (parameters.shards.empty() && impl_->group_sizes.empty()) {
    throw std::invalid_argument(error_text("optim", "the optimizer got an empty parameter list."));
  }
  std::unordered_set<const c10::TensorImpl*> earlier;
  for (const Impl::Member& member : impl_->members) {
    earlier.insert(member.shard.local().unsafeGetTensorImpl());
  }
  std::vector<Impl::Member> added;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const Shard& shard : parameters.shards) {
    const at::Tensor& local = shard.local();
    const std::string name = Impl::name_of(impl_->members.size() + added.size());
    if (earlier.contains(local.unsafeGetTensorImpl())) {
      throw std::invalid_argument(
          error_text("optim", name, " is in another parameter group already."));
    }
    if (!local.is_leaf() && !local.retains_grad() && !impl_->rule.plan(options).differentiable) {
      throw std::invalid_argument(
          error_text("optim", name, " is not a leaf, so it gets no gradient."));
    }
    if (detail::is_locked(local)) {
      throw std::invalid_argument(
          error_text("optim", name, " is a weight of a sharded module. Give the optimizer ",
                     "the sharded model's parameters(), not the module's."));
    }
    if (const std::string why = detail::objection_to_parameter(
            impl_->rule, impl_->rule.plan(options), local, &shard.spec());
        !why.empty()) {
      throw std::invalid_argument(
          error_text("optim", impl_->rule.traits.name, ": ", name, " ", why, "."));
    }
    // LibTorch lists a tied parameter under each of its names.
    if (seen.insert(local.unsafeGetTensorImpl()).second) {
      added.push_back(
          {shard, impl_->group_sizes.size(), std::vector<at::Tensor>(impl_->keys.size())});
    }
  }
  for (Impl::Member& member : added) {
    if (impl_->rule.plan(options).step_in_backward && member.shard.local().requires_grad()) {
      if (!impl_->backward_steps) {
        impl_->backward_steps = std::make_shared<detail::BackwardSteps>();
      }
      const auto& hook = impl_->hooks.emplace_back(
          std::make_shared<Impl::Hook>(Impl::Hook{impl_.get(), impl_->members.size()}));
      detail::set_gradient_sink(member.shard.local(),
                                [hook] { hook->impl->owner->step_in_backward(hook->position); });
    }
    impl_->members.push_back(std::move(member));
  }
  impl_->group_sizes.push_back(added.size());
}

void Optimizer::step() { step(detail::Unscaling()); }

at::Tensor Optimizer::step(const std::function<at::Tensor()>& closure) {
  at::Tensor loss;
  {
    const c10::AutoGradMode grad_mode(true);
    loss = closure();
  }
  step();
  return loss;
}

void Optimizer::step(const detail::Unscaling& unscaling) {
  Impl& self = *impl_;
  if (self.backward_steps) {
    std::vector<std::vector<double>> options(param_group_count());
    for (size_t group = 0; group < options.size(); ++group) {
      options[group] = flat_options(group);
    }
    self.backward_factor = 1;
    self.backward_steps->close(options);
  }
  const std::vector<detail::StepCount*> counts = self.begin_step();
  step_some(0, self.members.size(), unscaling);
  std::ranges::for_each(counts, &detail::StepCount::finish_step);
}

void Optimizer::step_in_backward(size_t position) {
  Impl& self = *impl_;
  const Impl::Member& member = self.members[position];
  const auto drop = c10::make_scope_exit([&] { member.shard.local().mutable_grad().reset(); });
  bool clips = false;
  for (size_t group = 0; group < param_group_count(); ++group) {
    clips = clips || self.rule.plan(flat_options(group)).max_grad_norm;
  }
  self.backward_steps->run({position, member.group, flat_options(member.group), clips},
                           [&] { step_some(position, 1, {.factor = self.backward_factor}); });
}

bool Optimizer::steps_in_backward() const { return impl_->backward_steps != nullptr; }

void Optimizer::scale_next_backward(double factor) { impl_->backward_factor = factor; }

void Optimizer::step_some(size_t first, size_t count, const detail::Unscaling& unscaling) {
  Impl& self = *impl_;
  std::vector<detail::Settings> groups;
  groups.reserve(param_group_count());
  for (size_t group = 0; group < param_group_count(); ++group) {
    groups.push_back({flat_options(group)});
  }
  const std::span members = std::span(self.members).subspan(first, count);
  self.entries.clear();
  for (const Impl::Member& member : members) {
    detail::Entry& entry = self.entries.emplace_back();
    entry.group = member.group;
    entry.position = first + self.entries.size() - 1;
    entry.spec = &member.shard.spec();
    entry.ranks = &member.shard.group();
    entry.param = detail::Borrowed::borrowed(member.shard.local());
    entry.grad = detail::Borrowed::borrowed(member.shard.local().grad());
    for (size_t key = 0; key < self.keys.size(); ++key) {
      self.keys[key].in(entry) = detail::Borrowed::borrowed(member.state[key]);
    }
  }
  self.grad_norm =
      detail::run_step({.rule = self.rule,
                        .groups = groups,
                        .entries = self.entries,
                        .gradients = [&]() -> const detail::Gradients& { return gradients(); },
                        .name_of = [&](size_t index) { return Impl::name_of(first + index); },
                        .unscaling = unscaling});
  for (size_t index = 0; index < count; ++index) {
    detail::Entry& entry = self.entries[index];
    for (size_t key = 0; key < self.keys.size() && entry.has_new_tensors; ++key) {
      if (const at::Tensor& tensor = *self.keys[key].in(entry);
          tensor.defined() || self.keys[key].is_superseded_in(entry)) {
        members[index].state[key] = tensor;
      }
    }
  }
  self.entries.clear();
}

const detail::Gradients& Optimizer::gradients() {
  impl_->gradients.clear();
  for (const Impl::Member& member : impl_->members) {
    impl_->gradients.add(member.shard);
  }
  return impl_->gradients;
}

void Optimizer::skip_step() { impl_->grad_norm.reset(); }

void Optimizer::zero_grad() {
  for (const Impl::Member& member : impl_->members) {
    member.shard.local().mutable_grad().reset();
  }
}

std::string_view Optimizer::name() const { return impl_->rule.traits.name; }

std::string_view Optimizer::implementation() const {
  auto slowest = detail::Implementation::kFused;
  for (const Impl::Member& member : impl_->members) {
    slowest =
        std::max(slowest, detail::implementation_for(impl_->rule.plan(flat_options(member.group)),
                                                     member.shard.local()));
  }
  return detail::name_of(slowest);
}

std::optional<double> Optimizer::grad_norm() const {
  return impl_->grad_norm.defined() ? std::optional(impl_->grad_norm.item<double>()) : std::nullopt;
}

size_t Optimizer::param_group_count() const { return impl_->group_sizes.size(); }

std::vector<Shard> Optimizer::parameters() const {
  std::vector<Shard> shards;
  shards.reserve(impl_->members.size());
  for (const Impl::Member& member : impl_->members) {
    shards.push_back(member.shard);
  }
  return shards;
}

StateDict Optimizer::state_dict() const {
  if (impl_->backward_steps) {
    impl_->backward_steps->refuse_half_step();
  }
  return present_state();
}

StateDict Optimizer::present_state() const {
  StateDict dict;
  for (size_t group = 0; group < param_group_count(); ++group) {
    StateDict::ParamGroup& saved = dict.param_groups.emplace_back();
    saved.size = impl_->group_sizes[group];
    const std::vector<double> values = flat_options(group);
    for (const detail::Field& field : impl_->rule.fields) {
      const auto part = std::span(values).subspan(field.offset, field.width());
      saved.options[field.name].assign(part.begin(), part.end());
    }
  }
  for (const Impl::Member& member : impl_->members) {
    auto& state = dict.state.emplace_back();
    for (size_t key = 0; key < impl_->keys.size(); ++key) {
      if (member.state[key].defined()) {
        state[impl_->keys[key].name] = member.state[key];
      }
    }
  }
  return dict;
}

void Optimizer::load_state_dict(const StateDict& dict) {
  prepare_load(dict, /*keeps_tensors=*/false)();
}

std::function<void()> Optimizer::prepare_load(const StateDict& dict, bool keeps_tensors) {
  Impl& self = *impl_;
  std::vector<size_t> saved_sizes(dict.param_groups.size());
  std::ranges::transform(dict.param_groups, saved_sizes.begin(), &StateDict::ParamGroup::size);
  detail::check_group_sizes(self.group_sizes, saved_sizes);
  if (dict.state.size() != self.members.size()) {
    throw std::invalid_argument(error_text("optim", "the saved state has ", dict.state.size(),
                                           " parameters, and this ", "optimizer has ",
                                           self.members.size(), ". Nothing was loaded."));
  }
  std::vector<std::vector<double>> options;
  options.reserve(param_group_count());
  for (size_t group = 0; group < param_group_count(); ++group) {
    options.push_back(self.options_from(dict.param_groups[group], flat_options(group)));
  }
  std::vector<detail::NamedState> states;
  for (size_t index = 0; index < self.members.size(); ++index) {
    const Impl::Member& member = self.members[index];
    states.push_back(detail::fitted_state(self.rule, self.rule.plan(options[member.group]),
                                          Impl::name_of(index), member.shard.local(),
                                          &member.shard.spec(), dict.state[index], keeps_tensors));
  }
  return [this, &self, options = std::move(options), states = std::move(states)]() mutable {
    if (self.backward_steps) {
      (*self.backward_steps).reset();
    }
    for (size_t group = 0; group < param_group_count(); ++group) {
      set_flat_options(group, options[group]);
    }
    for (size_t index = 0; index < self.members.size(); ++index) {
      detail::forget_master(self.members[index].shard.local());
      for (size_t key = 0; key < self.keys.size(); ++key) {
        self.members[index].state[key] = states[index][self.keys[key].name];
      }
    }
  };
}

void Optimizer::move_state_to_host() {
  if (impl_->grad_norm.defined()) {
    impl_->grad_norm = impl_->grad_norm.cpu();
  }
  for (Impl::Member& member : impl_->members) {
    for (at::Tensor& tensor : member.state) {
      tensor = tensor.defined() ? tensor.cpu() : tensor;
    }
  }
}

}  // namespace shardine::optim
