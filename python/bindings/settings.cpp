#include "settings.h"

#include "base/text.h"
#include "optim/saved_options.h"
#include "tensors.h"

#include <torch/csrc/Dtype.h>

#include <cmath>
#include <unordered_map>

namespace shardine::python {
namespace {

/// The groups of an optimizer that the first release has pickled lack these.
bool is_newer_than_a_pickle(std::string_view name) {
  return name == "state_dtype" || name == "stochastic_rounding" || name == "step_in_backward";
}

/// With step_in_backward a group is read for each parameter, and making its keys would show.
py::handle key_for(const char* name) {
  static std::unordered_map<const char*, PyObject*> keys;  // under the GIL
  PyObject*& key = keys[name];
  return key = key != nullptr ? key : interned(name);
}

class SettingsReader {
 public:
  SettingsReader(const detail::RuleRow& rule, py::handle group)
      : rule_(rule),
        group_(py::reinterpret_borrow<py::object>(group)),
        is_differentiable_(py::bool_(group.attr(key_for("get"))(key_for("differentiable")))) {}

  void read(const detail::Field& field) {
    using Kind = detail::Field::Kind;
    const auto value = py::reinterpret_borrow<py::object>(find_in(group_, key_for(field.name)));
    if (!value && is_newer_than_a_pickle(field.name)) {
      settings.values.push_back(rule_.defaults[field.offset]);
      return;
    }
    if (!value) {
      throw std::invalid_argument(text("a parameter group lacks '", field.name,
                                       "'. It belongs to another kind of optimizer."));
    }
    if (field.is_optional() && value.is_none()) {
      settings.values.push_back(NAN);
    } else if (field.is_flag()) {
      settings.values.push_back(py::bool_(value) ? 1 : 0);
    } else if (field.kind == Kind::kOptionalDtype) {
      if (!THPDtype_Check(value.ptr())) {
        throw py::type_error(text(field.name, " must be a torch.dtype or None, got ",
                                  std::string(py::repr(value)), "."));
      }
      settings.values.push_back(static_cast<double>(value.cast<at::ScalarType>()));
    } else if (field.kind == Kind::kOptionalChoice) {
      settings.values.push_back(field.choice_named(std::string(py::str(value))));
    } else if (field.width() == 1) {
      read_number(field, value, "");
    } else if (py::hasattr(value, key_for("__len__")) && py::len(value) == field.width()) {
      constexpr std::array kIndices{"[0]", "[1]", "[2]"};
      for (size_t index = 0; index < field.width(); ++index) {
        const py::object member = value[py::int_(index)];
        field.may_lack(index) && member.is_none() ? settings.values.push_back(NAN)
                                                  : read_number(field, member, kIndices.at(index));
      }
    } else {
      throw std::invalid_argument(
          text(field.name, " must be a ", field.width() == 2 ? "pair" : "triple", " of numbers."));
    }
  }

  detail::Settings settings;

 private:
  void read_number(const detail::Field& field, const py::object& value, const char* index) {
    const at::Tensor tensor = THPVariable_Check(value.ptr()) ? tensor_of(value) : at::Tensor();
    if (tensor.defined() && tensor.numel() != 1) {
      throw std::invalid_argument(text("Tensor ", field.name, index, " must be 1-element."));
    }
    if (!py::hasattr(value, key_for("__float__"))) {
      throw py::type_error(
          text(field.name, index, " must be a number, got ", std::string(py::repr(value)), "."));
    }
    settings.values.push_back(tensor.defined() ? tensor.item<double>()
                                               : static_cast<double>(py::float_(value)));
    if (field.is_optional() && std::isnan(settings.values.back())) {
      throw std::invalid_argument(text(field.name, " must be a number or None, got nan."));
    }
    if (is_differentiable_ && tensor.defined() && tensor.requires_grad()) {
      settings.tensors.resize(settings.values.size());
      settings.tensors.back() = tensor;
    }
  }

  std::string text(const auto&... parts) const {
    return detail::error_text("optim", rule_.traits.name, ": ", parts...);
  }

  const detail::RuleRow& rule_;
  py::dict group_;
  bool is_differentiable_;
};

detail::OptionValue option_in(const py::dict& group, py::handle key) {
  const py::handle value = find_in(group, key);
  if (!value) {
    return detail::OptionValue::kMissing;
  }
  const bool is_off = value.is_none() || (py::isinstance<py::int_>(value) && !value.cast<bool>());
  return is_off ? detail::OptionValue::kOff : detail::OptionValue::kSet;
}

}  // namespace

detail::Settings read_settings(const detail::RuleRow& rule, py::handle group) {
  SettingsReader reader(rule, group);
  for (const detail::Field& field : rule.fields) {
    reader.read(field);
  }
  return std::move(reader.settings);
}

py::dict loaded_group(const py::dict& present, const py::dict& saved) {
  py::dict group;
  for (const py::handle key : saved | present) {
    const bool keeps = detail::keeps_present_option(std::string(py::str(key)),
                                                    option_in(present, key), option_in(saved, key));
    if (const py::handle value = find_in(keeps ? present : saved, key)) {
      group[key] = value;
    }
  }
  return group;
}

}  // namespace shardine::python
