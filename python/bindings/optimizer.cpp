// torch.optim keeps options and state in dictionaries that users may edit at any time. So each step
// reads them afresh, and C++ keeps nothing.

#include "base/text.h"
#include "optim/aten/codec.h"
#include "optim/backward_steps.h"
#include "optim/cpu/kernels.h"
#include "optim/saved_options.h"
#include "optim/state.h"
#include "optim/state_spec.h"
#include "optim/step.h"
#include "settings.h"
#include "tensors.h"

#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ScopeExit.h>

#include <cmath>

namespace shardine::python {
namespace {

using detail::Borrowed;
using detail::Field;

/// Finds each parameter's state. A tensor's hash is a Python call, and the dictionary is usually in
/// the order of the parameters, so the next item is tried first.
class StateFinder {
 public:
  explicit StateFinder(py::handle state) : state_(state) {}

  py::handle find(py::handle parameter) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    if (Py_ssize_t next = position_;
        PyDict_Next(state_.ptr(), &next, &key, &value) != 0 && key == parameter.ptr()) {
      position_ = next;
      return value;
    }
    return find_in(state_, parameter);
  }

 private:
  py::handle state_;
  Py_ssize_t position_ = 0;
};

using Sharding = std::pair<detail::ShardSpec, Group>;

/// Nothing for a plain tensor.
std::optional<Sharding> sharding_of(py::handle tensor) {
  return local_object(tensor)
             ? std::optional(dtensor_helpers().attr("sharding_of")(tensor).cast<Sharding>())
             : std::nullopt;
}

const detail::ShardSpec* spec_in(const std::optional<Sharding>& sharding) {
  return sharding ? &sharding->first : nullptr;
}

/// The values of 8-bit state, sharded as its codes are.
py::object decoded_state(py::handle codes, py::handle scales) {
  Lender lender;
  const std::optional<Sharding> sharding = sharding_of(codes);
  const at::Tensor own =
      detail::own_scales(lender.local(scales), lender.local(codes), spec_in(sharding));
  if (!own.defined()) {
    throw std::invalid_argument(detail::error_text(
        "optim", "the saved state has 8-bit codes whose scales do not fit. Nothing was loaded."));
  }
  const at::Tensor values =
      detail::decoded(lender.local(codes), own.to(lender.local(codes).device()));
  return sharding ? dtensor_helpers().attr("wrap_like")(values, codes) : py::cast(values);
}

class Rule {
 public:
  explicit Rule(const std::string& name)
      : row_(detail::rule_named(name)), keys_(detail::state_keys(row_)) {
    for (const detail::StateKey& key : keys_) {
      key_names_.push_back(interned(key.name.c_str()));
    }
  }

  /// Every option with its default: the rule's own, and then those that all rules have.
  [[nodiscard]] py::dict defaults() const {
    py::dict defaults;
    for (const Field& field : row_.fields) {
      defaults[field.name] = default_of(field);
    }
    return defaults;
  }

  void check(const py::dict& group) const { row_.check(settings_of(group).values); }

  [[nodiscard]] std::vector<double> values(const py::dict& group) const {
    return settings_of(group).values;
  }

  /// Throws if the group's options do not suit this parameter.
  void check_parameter(const py::dict& group, const std::string& name, py::handle parameter) const {
    const detail::Plan plan = row_.plan(settings_of(group).values);
    if (!detail::needs_spec(row_, plan) && !plan.state_dtype) {
      return;
    }
    const std::optional<Sharding> sharding = sharding_of(parameter);
    const std::string why =
        detail::objection_to_parameter(row_, plan, Lender().local(parameter), spec_in(sharding));
    if (!why.empty()) {
      throw std::invalid_argument(
          detail::error_text("optim", row_.traits.name, ": ", name, " ", why, "."));
    }
  }

  /// The groups after a load. As in torch, a flag that an old state dict lacks gets its default.
  [[nodiscard]] py::list loaded_groups(const std::vector<py::dict>& present,
                                       const std::vector<py::dict>& saved) const {
    detail::check_group_sizes(sizes_of(present), sizes_of(saved));
    py::list groups;
    for (size_t index = 0; index < saved.size(); ++index) {
      const py::dict group = loaded_group(present[index], saved[index]);
      for (const Field& field : row_.fields) {
        if (field.is_flag() || field.is_optional()) {
          group.attr("setdefault")(field.name, default_of(field));
        }
      }
      row_.check_saved(settings_of(group).values);
      groups.append(group);
    }
    return groups;
  }

  [[nodiscard]] std::string_view implementation(const py::list& groups) const {
    auto slowest = detail::Implementation::kFused;
    Lender lender;
    for (const py::handle group : groups) {
      const detail::Plan plan = row_.plan(settings_of(group).values);
      for (const py::handle parameter : group["params"]) {
        slowest = std::max(slowest, detail::implementation_for(plan, lender.local(parameter)));
      }
    }
    return detail::name_of(slowest);
  }

  /// The norm that clips is over `clipped` if they are given, else over those of the groups.
  /// `first` is the position of their first parameter in its optimizer.
  at::Tensor step(const py::list& groups, const py::dict& state, const detail::Unscaling& unscaling,
                  const std::optional<std::vector<py::handle>>& clipped, size_t first) const {
    // Kept between steps for their memory.
    thread_local std::vector<detail::Entry> entries;
    thread_local std::vector<py::handle> parameters;
    thread_local detail::Gradients gradients;
    Lender lender;
    const auto clear = c10::make_scope_exit([] {
      entries.clear();
      parameters.clear();
      gradients.clear();
    });

    std::vector<detail::Settings> settings;
    std::deque<std::optional<Sharding>> shardings;
    StateFinder states(state);
    bool clips = false;
    for (const py::handle group : groups) {
      const detail::Plan plan = row_.plan(settings.emplace_back(settings_of(group)).values);
      clips = clips || plan.max_grad_norm.has_value();
      for (const py::handle parameter : group["params"]) {
        parameters.push_back(parameter);
        fill(entries.emplace_back(), parameter, states, lender);
        entries.back().group = settings.size() - 1;
        entries.back().position = first + entries.size() - 1;
        if (detail::needs_spec(row_, plan) || entries.back().codes[0]->defined()) {
          const auto& sharding = shardings.emplace_back(sharding_of(parameter));
          entries.back().spec = spec_in(sharding);
          entries.back().ranks = sharding ? &sharding->second : nullptr;
        }
        if (plan.differentiable && local_object(parameter)) {
          throw std::invalid_argument(
              detail::error_text("optim", "differentiable=True cannot step a DTensor."));
        }
      }
    }
    const std::vector<py::handle>& in_norm = clipped ? *clipped : parameters;
    for (size_t index = 0; clips && index < in_norm.size(); ++index) {
      lender.add_gradient(gradients, in_norm[index]);
    }

    at::Tensor norm;
    {
      const py::gil_scoped_release no_gil;
      norm =
          detail::run_step({.rule = row_,
                            .groups = settings,
                            .entries = entries,
                            .gradients = []() -> const detail::Gradients& { return gradients; },
                            .name_of = [&](size_t index) { return parameter_name(groups, index); },
                            .unscaling = unscaling});
    }
    for (size_t index = 0; index < entries.size(); ++index) {
      keep(entries[index], parameters[index], state);
    }
    return norm;
  }

  /// A copy of one parameter's saved state, ready for a step. Keys that no rule knows stay as they
  /// are.
  [[nodiscard]] py::dict fitted(const py::dict& group, const std::string& name,
                                py::handle parameter, const py::dict& saved,
                                bool keeps_tensors) const {
    const bool is_sharded = static_cast<bool>(local_object(parameter));
    detail::NamedState tensors;
    Lender lender;
    for (const auto [key, value] : saved) {
      if (py::isinstance<py::int_>(value) || py::isinstance<py::float_>(value)) {
        tensors[py::str(key)] = at::scalar_tensor(value.cast<double>(), at::kDouble);
      } else if (THPVariable_Check(value.ptr())) {
        const bool has_full_shape = tensor_of(value).sizes() == tensor_of(parameter).sizes();
        const bool is_shaped = std::ranges::any_of(keys_, [&](const auto& own) {
          return own.is_shaped() && py::str(own.name).equal(key);
        });
        if (is_shaped && !has_full_shape) {
          throw std::invalid_argument(detail::error_text(
              "optim", row_.traits.name, ": the saved state of ", name, " has '",
              std::string(py::str(key)), "' of shape ", tensor_of(value).sizes(), ", expected ",
              tensor_of(parameter).sizes(), ". Nothing was loaded."));
        }
        tensors[py::str(key)] = lender.local(
            is_shaped && is_sharded ? dtensor_helpers().attr("shard_like")(value, parameter)
                                    : py::reinterpret_borrow<py::object>(value));
      }
    }
    const detail::Plan plan = row_.plan(settings_of(group).values);
    const bool has_codes = std::ranges::any_of(
        tensors, [](const auto& item) { return item.first.ends_with(detail::kCodesSuffix); });
    const std::optional<Sharding> sharding =
        has_codes || detail::needs_spec(row_, plan) ? sharding_of(parameter) : std::nullopt;
    const detail::NamedState local = detail::fitted_state(
        row_, plan, name, lender.local(parameter), spec_in(sharding), tensors, keeps_tensors);
    py::dict result = saved.attr("copy")();
    for (const detail::StateKey& key : keys_) {
      if (const auto found = local.find(key.name); found != local.end()) {
        result[key.name.c_str()] = presented(key, found->second, parameter);
      } else {
        result.attr("pop")(key.name, py::none());
      }
    }
    return result;
  }

 private:
  [[nodiscard]] py::object default_of(const Field& field) const {
    py::list members;
    for (const double value : std::span(row_.defaults).subspan(field.offset, field.width())) {
      if (std::isnan(value)) {
        members.append(py::none());
      } else if (field.kind == Field::Kind::kCount) {
        members.append(static_cast<int64_t>(value));
      } else {
        members.append(field.is_flag() ? py::cast(value != 0) : py::cast(value));
      }
    }
    return field.width() > 1 ? py::object(py::tuple(members)) : members[0];
  }

  static std::vector<size_t> sizes_of(const std::vector<py::dict>& groups) {
    std::vector<size_t> sizes;
    sizes.reserve(groups.size());
    for (const py::dict& group : groups) {
      sizes.push_back(py::len(group["params"]));
    }
    return sizes;
  }

  [[nodiscard]] detail::Settings settings_of(py::handle group) const {
    return read_settings(row_, group);
  }

  void fill(detail::Entry& entry, py::handle parameter, StateFinder& states, Lender& lender) const {
    entry.param = Borrowed::borrowed(lender.local(parameter));
    entry.grad = Borrowed::borrowed(lender.local_gradient(parameter));
    const py::handle own = entry.grad->defined() ? states.find(parameter) : py::handle();
    Py_ssize_t left = own ? PyDict_Size(own.ptr()) : 0;
    for (size_t key = 0; left > 0 && key < keys_.size(); ++key) {
      const py::handle value = find_in(own, key_names_[key]);
      left -= value ? 1 : 0;
      if (!value || value.is_none()) {
        continue;
      }
      // An old pickle counts steps in a plain number.
      const bool is_number = PyLong_Check(value.ptr()) || PyFloat_CheckExact(value.ptr());
      keys_[key].in(entry) =
          is_number ? Borrowed::owned(at::scalar_tensor(value.cast<double>(), at::kDouble))
                    : Borrowed::borrowed(lender.local(value));
      entry.has_new_tensors = entry.has_new_tensors || is_number;
    }
  }

  void keep(detail::Entry& entry, py::handle parameter, const py::dict& state) const {
    const at::Tensor& outer = tensor_of(parameter);
    if (!outer.is_same(*entry.param) && entry.grad->defined()) {
      detail::bump_version(outer);
    }
    if (!entry.has_new_tensors) {
      return;
    }
    const py::object own = state.attr("setdefault")(parameter, py::dict());
    for (const detail::StateKey& key : keys_) {
      if (const at::Tensor& tensor = *key.in(entry); tensor.defined()) {
        own[key.name.c_str()] = presented(key, tensor, parameter);
      } else if (key.is_superseded_in(entry)) {
        own.attr("pop")(key.name, py::none());
      }
    }
  }

  static py::object presented(const detail::StateKey& key, const at::Tensor& tensor,
                              py::handle parameter) {
    if (key.kind == detail::StateKey::Kind::kScales) {
      if (const std::optional<Sharding> sharding = sharding_of(parameter)) {
        return dtensor_helpers().attr("wrap_beside")(
            tensor, detail::spec_of_scales(sharding->first).shape().vec(), parameter);
      }
    }
    return key.is_shaped() && local_object(parameter)
               ? dtensor_helpers().attr("wrap_like")(tensor, parameter)
               : py::cast(tensor);
  }

  static std::string parameter_name(const py::list& groups, size_t index) {
    const py::gil_scoped_acquire gil;
    return py::str(py::module_::import("shardine.optim._base")
                       .attr("parameter_names")(groups)[py::int_(index)]);
  }

  const detail::RuleRow& row_;
  std::vector<detail::StateKey> keys_;
  std::vector<PyObject*> key_names_;
};

}  // namespace

void bind_optimizer(py::module_& module) {
  py::class_<detail::Unscaling>(module, "Unscaling").def(py::init());
  py::class_<Rule>(module, "Rule")
      .def(py::init<const std::string&>())
      .def("defaults", &Rule::defaults)
      .def("check", &Rule::check)
      .def("values", &Rule::values)
      .def("check_parameter", &Rule::check_parameter)
      .def("loaded_groups", &Rule::loaded_groups)
      .def("implementation", &Rule::implementation)
      .def("step", &Rule::step)
      .def("fitted", &Rule::fitted);
  using detail::BackwardSteps;
  py::class_<BackwardSteps, std::shared_ptr<BackwardSteps>>(module, "BackwardSteps")
      .def(py::init())
      .def_static("exist", &BackwardSteps::exist)
      .def_static("note_scaled", &BackwardSteps::note_scaled)
      .def("run",
           [](BackwardSteps& self, size_t position, size_t group, std::vector<double> options,
              bool clips, const py::function& step) {
             self.run({position, group, std::move(options), clips}, [&] { step(); });
           })
      .def("close", &BackwardSteps::close)
      .def("has_stepped", &BackwardSteps::has_stepped)
      .def("refuse_half_step", &BackwardSteps::refuse_half_step)
      .def("reset", &BackwardSteps::reset);
  module.def("refuse_clipping_in_backward", [] { detail::refuse_clipping_in_backward(); });
  module.def("decoded_state", &decoded_state);
  module.def("factor_state_names", &detail::factor_state_names);
  module.def("loaded_group", &loaded_group);
  module.def("scalar_state_names", &detail::scalar_state_names);
  module.def("rule_names", [] {
    py::list names;
    for (const detail::RuleRow& row : detail::rule_table()) {
      names.append(row.traits.name);
    }
    return names;
  });
  module.def("forget_master",
             [](py::handle parameter) { detail::forget_master(Lender().local(parameter)); });
  module.def("drop_gradients", [](const py::iterable& parameters) {
    for (const py::handle parameter : parameters) {
      const at::Tensor dropped = std::exchange(tensor_of(parameter).mutable_grad(), {});
    }
  });
  module.def("instruction_set", [] { return detail::best_kernels().instruction_set; });
}

}  // namespace shardine::python
