#include "checkpoint/model_fit.h"

#include <ATen/ops/view_as_complex.h>

#include <algorithm>
#include <map>

namespace shardine::detail {
namespace {

std::string some_of(const std::vector<std::string>& names) {
  constexpr size_t kShown = 5;
  std::string text;
  for (size_t i = 0; i < std::min(names.size(), kShown); ++i) {
    text += (i > 0 ? ", " : "") + in_quotes(names[i]);
  }
  return names.size() > kShown ? c10::str(text, " and ", names.size() - kShown, " more") : text;
}

std::string unmatched_text(const std::vector<std::string>& missing,
                           const std::vector<std::string>& unexpected) {
  return c10::str(missing.empty() ? "" : "it lacks " + some_of(missing),
                  missing.empty() || unexpected.empty() ? "" : "; ",
                  unexpected.empty() ? "" : "the model here has no " + some_of(unexpected));
}

/// With its dot.
std::string_view module_part(std::string_view name) { return name.substr(0, name.rfind('.') + 1); }

void check_no_scale_is_dropped(const ModelFit& fit) {
  std::map<std::string_view, std::string_view> scale_in;
  for (const std::string& name : fit.unexpected) {
    const std::string_view last = std::string_view(name).substr(module_part(name).size());
    if (last.find("scale") != std::string_view::npos || last == "SCB") {  // bitsandbytes' name
      scale_in.emplace(module_part(name), name);
    }
  }
  for (const std::string& name : fit.widened) {
    for (const std::string& owner : {std::string(module_part(name)), name + "."}) {
      if (const auto scale = scale_in.find(owner); scale != scale_in.end()) {
        throw Fault(in_quotes(name), " is quantized there, and the model here has no tensor for ",
                    "its scale ", in_quotes(scale->second), ", without which its values are ",
                    "wrong. Dequantize the weights, or load them into a quantized model");
      }
    }
  }
}

}  // namespace

void ModelFit::check(bool strict, const std::function<bool(const std::string&)>& may_lack) const {
  check_no_scale_is_dropped(*this);
  if (!fills_any && !(missing.empty() && unexpected.empty())) {
    throw Fault("it fills nothing of the model: ", unmatched_text(missing, unexpected),
                ". Check that it is of this model, and that the names have the same prefix");
  }
  if (!strict) {
    return;
  }
  std::vector<std::string> needed = missing;
  if (may_lack) {
    std::erase_if(needed, may_lack);
  }
  if (!needed.empty() || !unexpected.empty()) {
    throw Fault(unmatched_text(needed, unexpected),
                ". Build the model that was saved, or turn `strict` off");
  }
}

bool is_widened(c10::ScalarType from, c10::ScalarType to) {
  return c10::elementSize(from) == 1 && c10::isFloatingType(to) && from != to;
}

bool can_fill(const TensorType& saved, const TensorType& own) {
  const bool is_scalar = own.shape.empty() && saved.shape == std::vector<int64_t>{1};
  return saved.shape == own.shape || is_scalar || saved == own.in_file();
}

at::Tensor with_dimensions_of(const at::Tensor& rows, const TensorType& own) {
  if (rows.dim() == std::ssize(own.shape)) {
    return rows;
  }
  return rows.size(-1) == 2 ? at::view_as_complex(rows) : rows.squeeze(0);
}

at::Tensor rows_for(const at::Tensor& rows, const TensorType& own) {
  const at::Tensor result = with_dimensions_of(rows, own);
  // The usual cast is left to the copy, which needs no memory for it.
  return is_plain_float(result.scalar_type()) && is_plain_float(own.dtype) ? result
                                                                           : result.to(own.dtype);
}

}  // namespace shardine::detail
