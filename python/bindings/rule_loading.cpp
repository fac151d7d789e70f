#include "base/text.h"
#include "optim/aten/codec.h"
#include "optim/saved_options.h"
#include "rule.h"
#include "settings.h"
#include "tensors.h"

#include <ATen/ops/scalar_tensor.h>

namespace shardine::python {
namespace {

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

std::vector<size_t> sizes_of(const std::vector<py::dict>& groups) {
  std::vector<size_t> sizes;
  sizes.reserve(groups.size());
  for (const py::dict& group : groups) {
    sizes.push_back(py::len(group["params"]));
  }
  return sizes;
}

/// The groups after a load. As in torch, a flag that an old state dict lacks gets its default.
py::list loaded_groups(const Rule& rule, const std::vector<py::dict>& present,
                       const std::vector<py::dict>& saved) {
  detail::check_group_sizes(sizes_of(present), sizes_of(saved));
  py::list groups;
  for (size_t index = 0; index < saved.size(); ++index) {
    const py::dict group = loaded_group(present[index], saved[index]);
    for (const detail::Field& field : rule.row.fields) {
      if (field.is_flag() || field.is_optional()) {
        group.attr("setdefault")(field.name, default_of(rule, field));
      }
    }
    rule.row.check_saved(read_settings(rule.row, group).values);
    groups.append(group);
  }
  return groups;
}

/// A copy of one parameter's saved state, ready for a step. Keys that no rule knows stay as they
/// are.
py::dict fitted(const Rule& rule, const py::dict& group, const std::string& name,
                py::handle parameter, const py::dict& saved, bool keeps_tensors) {
  const bool is_sharded = static_cast<bool>(local_object(parameter));
  detail::NamedState tensors;
  Lender lender;
  for (const auto [key, value] : saved) {
    if (py::isinstance<py::int_>(value) || py::isinstance<py::float_>(value)) {
      tensors[py::str(key)] = at::scalar_tensor(value.cast<double>(), at::kDouble);
    } else if (THPVariable_Check(value.ptr())) {
      const bool has_full_shape = tensor_of(value).sizes() == tensor_of(parameter).sizes();
      const bool is_shaped = std::ranges::any_of(rule.keys, [&](const auto& own) {
        return own.is_shaped() && py::str(own.name).equal(key);
      });
      if (is_shaped && !has_full_shape) {
        throw std::invalid_argument(detail::error_text(
            "optim", rule.row.traits.name, ": the saved state of ", name, " has '",
            std::string(py::str(key)), "' of shape ", tensor_of(value).sizes(), ", expected ",
            tensor_of(parameter).sizes(), ". Nothing was loaded."));
      }
      tensors[py::str(key)] = lender.local(
          is_shaped && is_sharded ? dtensor_helpers().attr("shard_like")(value, parameter)
                                  : py::reinterpret_borrow<py::object>(value));
    }
  }
  const detail::Plan plan = rule.plan_of(group);
  const bool has_codes = std::ranges::any_of(
      tensors, [](const auto& item) { return item.first.ends_with(detail::kCodesSuffix); });
  const std::optional<Sharding> sharding =
      has_codes || detail::needs_spec(rule.row, plan) ? sharding_of(parameter) : std::nullopt;
  const detail::NamedState local = detail::fitted_state(
      rule.row, plan, name, lender.local(parameter), spec_in(sharding), tensors, keeps_tensors);
  py::dict result = saved.attr("copy")();
  for (const detail::StateKey& key : rule.keys) {
    if (const auto found = local.find(key.name); found != local.end()) {
      result[key.name.c_str()] = presented(key, found->second, parameter);
    } else {
      result.attr("pop")(key.name, py::none());
    }
  }
  return result;
}

}  // namespace

void bind_rule_loading(py::module_& module, py::class_<Rule>& rule) {
  rule.def("loaded_groups", &loaded_groups).def("fitted", &fitted);
  module.def("decoded_state", &decoded_state);
  module.def("loaded_group", &loaded_group);
}

}  // namespace shardine::python
