#include "base/text.h"
#include "rule.h"
#include "settings.h"
#include "tensors.h"

#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ScopeExit.h>

namespace shardine::python {
namespace {

using detail::Borrowed;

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

void read_entry(const Rule& rule, detail::Entry& entry, py::handle parameter, StateFinder& states,
                Lender& lender) {
  entry.param = Borrowed::borrowed(lender.local(parameter));
  entry.grad = Borrowed::borrowed(lender.local_gradient(parameter));
  const py::handle own = entry.grad->defined() ? states.find(parameter) : py::handle();
  Py_ssize_t left = own ? PyDict_Size(own.ptr()) : 0;
  for (size_t key = 0; left > 0 && key < rule.keys.size(); ++key) {
    const py::handle value = find_in(own, rule.key_names[key]);
    left -= value ? 1 : 0;
    if (!value || value.is_none()) {
      continue;
    }
    // An old pickle counts steps in a plain number.
    const bool is_number = PyLong_Check(value.ptr()) || PyFloat_CheckExact(value.ptr());
    rule.keys[key].in(entry) =
        is_number ? Borrowed::owned(at::scalar_tensor(value.cast<double>(), at::kDouble))
                  : Borrowed::borrowed(lender.local(value));
    entry.has_new_tensors = entry.has_new_tensors || is_number;
  }
}

void keep_entry(const Rule& rule, detail::Entry& entry, py::handle parameter,
                const py::dict& state) {
  const at::Tensor& outer = tensor_of(parameter);
  if (!outer.is_same(*entry.param) && entry.grad->defined()) {
    detail::bump_version(outer);
  }
  if (!entry.has_new_tensors) {
    return;
  }
  const py::object own = state.attr("setdefault")(parameter, py::dict());
  for (const detail::StateKey& key : rule.keys) {
    if (const at::Tensor& tensor = *key.in(entry); tensor.defined()) {
      own[key.name.c_str()] = presented(key, tensor, parameter);
    } else if (key.is_superseded_in(entry)) {
      own.attr("pop")(key.name, py::none());
    }
  }
}

std::string parameter_name(const py::list& groups, size_t index) {
  const py::gil_scoped_acquire gil;
  return py::str(
      py::module_::import("shardine.optim._base").attr("parameter_names")(groups)[py::int_(index)]);
}

/// The norm that clips is over `clipped` if they are given, else over those of the groups.
/// `first` is the position of their first parameter in its optimizer.
at::Tensor step_groups(const Rule& rule, const py::list& groups, const py::dict& state,
                       const detail::Unscaling& unscaling,
                       const std::optional<std::vector<py::handle>>& clipped, size_t first) {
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
    const detail::Plan plan =
        rule.row.plan(settings.emplace_back(read_settings(rule.row, group)).values);
    clips = clips || plan.max_grad_norm.has_value();
    for (const py::handle parameter : group["params"]) {
      parameters.push_back(parameter);
      read_entry(rule, entries.emplace_back(), parameter, states, lender);
      entries.back().group = settings.size() - 1;
      entries.back().position = first + entries.size() - 1;
      if (detail::needs_spec(rule.row, plan) || entries.back().codes[0]->defined()) {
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
    norm = detail::run_step({.rule = rule.row,
                             .groups = settings,
                             .entries = entries,
                             .gradients = []() -> const detail::Gradients& { return gradients; },
                             .name_of = [&](size_t index) { return parameter_name(groups, index); },
                             .unscaling = unscaling});
  }
  for (size_t index = 0; index < entries.size(); ++index) {
    keep_entry(rule, entries[index], parameters[index], state);
  }
  return norm;
}

}  // namespace

void bind_rule_step(py::class_<Rule>& rule) { rule.def("step", &step_groups); }

}  // namespace shardine::python
