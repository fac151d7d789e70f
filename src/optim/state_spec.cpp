#include "optim/state_spec.h"

#include <ATen/OpMathType.h>
#include <c10/util/accumulate.h>

namespace shardine::detail {
namespace {

using optim::rules::Content;

/// Shorter rows would spend more on their scales, and on the work for them, than they save.
constexpr int64_t kShortestCodedRow = 16;

at::IntArrayRef full_shape(const at::Tensor& param, const ShardSpec* spec) {
  return spec != nullptr ? spec->shape() : param.sizes();
}

int64_t row_size_of(at::IntArrayRef shape) {
  return shape.empty() ? 1 : c10::multiply_integers(shape.slice(1));
}

/// Into how many parts the dimensions from `first` on are split.
int64_t parts_from(int64_t first, const ShardSpec* spec) {
  int64_t parts = 1;
  if (spec != nullptr && !spec->is_replicated()) {
    for (const DimSplit& split : spec->splits()) {
      parts *= split.dim >= first ? split.parts : 1;
    }
  }
  return parts;
}

bool keeps_blocks_whole(const ShardSpec* spec) {
  const int64_t parts = parts_from(1, spec);
  return parts == 1 ||
         (spec->shape().size() == 2 && spec->shape()[1] % (parts * codec::kBlock) == 0);
}

bool has_codes(const Plan& plan, at::IntArrayRef shape) {
  return plan.state_dtype == at::kChar && row_size_of(shape) >= kShortestCodedRow;
}

std::vector<int64_t> scales_for(at::IntArrayRef shape) {
  return {shape[0], (row_size_of(shape) + codec::kBlock - 1) / codec::kBlock};
}

at::ScalarType dtype_of_codes(Content content) {
  return content == Content::kSquares ? at::kByte : at::kChar;
}

}  // namespace

StateSpec StateSpec::of(const RuleRow& rule, const Plan& plan, size_t slot, const at::Tensor& param,
                        const ShardSpec* spec) {
  const at::IntArrayRef shape = full_shape(param, spec);
  const Content content = rule.traits.contents[slot];
  if (content >= Content::kRowFactor) {
    const at::ScalarType dtype = at::toOpMathType(param.scalar_type());
    if (content == Content::kUnfactored || shape.size() < 2) {
      const bool is_kept = content == Content::kUnfactored && shape.size() < 2;
      return {is_kept ? Form::kLikeParameter : Form::kNone, dtype};
    }
    std::vector<int64_t> factor = shape.vec();
    factor[factor.size() - (content == Content::kRowFactor ? 1 : 2)] = 1;
    return {Form::kFactor, dtype, std::move(factor)};
  }
  const Form form = plan.initial.state[slot] ? Form::kLikeParameter : Form::kNone;
  if (form != Form::kNone && has_codes(plan, shape)) {
    return {Form::kCodes, dtype_of_codes(content)};
  }
  if (plan.state_dtype) {
    return {form, plan.state_dtype == at::kBFloat16 ? at::kBFloat16 : at::kFloat};
  }
  return {form, needs_master(plan, param) ? at::kFloat : param.scalar_type()};
}

ShardSpec spec_of_scales(const ShardSpec& of_codes) {
  const std::vector<int64_t> shape = scales_for(of_codes.shape());
  return of_codes.is_replicated() ? ShardSpec(shape, of_codes.mesh())
                                  : ShardSpec(shape, of_codes.mesh(), of_codes.splits());
}

std::vector<int64_t> shape_of_scales(const at::Tensor& codes) { return scales_for(codes.sizes()); }

at::Tensor own_scales(const at::Tensor& scales, const at::Tensor& codes, const ShardSpec* spec) {
  if (codes.dim() < 2 || !keeps_blocks_whole(spec)) {
    return {};
  }
  if (scales.sizes() == shape_of_scales(codes)) {
    return scales;
  }
  const bool are_all = spec != nullptr && scales.sizes() == scales_for(spec->shape());
  return are_all ? spec_of_scales(*spec).shard_of(scales) : at::Tensor();
}

std::string objection_to_parameter(const RuleRow& rule, const Plan& plan, const at::Tensor& param,
                                   const ShardSpec* spec) {
  const at::IntArrayRef shape = full_shape(param, spec);
  const at::ScalarType dtype = param.scalar_type();
  if (rule.traits.is_matrix_rule && (param.is_complex() || !is_plain(param))) {
    return "is complex or a tensor subclass, which this rule cannot step. Give it to AdamW";
  }
  if (rule.traits.name == std::string_view("Muon") && shape.size() != 2) {
    return c10::str("has the shape ", shape, ", and Muon only supports 2D parameters. Give it ",
                    "to AdamW");
  }
  if (plan.state_dtype && (dtype == at::kDouble || param.is_complex() || !is_plain(param))) {
    return "is fp64, complex or a tensor subclass, and state_dtype is for plain weights that a "
           "step computes in fp32. Put it in a group without that option";
  }
  if (plan.stochastic_rounding &&
      (dtype == at::kHalf || (dtype == at::kBFloat16 && !is_plain(param)))) {
    return "is fp16 or a tensor subclass, and stochastic_rounding is for plain bf16 weights. Use "
           "bf16, or master_weights";
  }
  if (has_codes(plan, shape) && !keeps_blocks_whole(spec)) {
    return c10::str("of shape ", shape, " is sharded on ", spec->text(), ", which would split ",
                    "its blocks of ", codec::kBlock, " codes. Shard it on dim 0, or give its ",
                    "group state_dtype=bfloat16");
  }
  if (plan.is_small() && parts_from(2, spec) > 1) {
    return c10::str("is sharded on ", spec->text(), ", and rounding at random needs shards on ",
                    "dim 0 or 1");
  }
  return {};
}

std::string objection_to_codes(const RuleRow& rule, size_t slot, const at::Tensor& codes,
                               const at::Tensor& scales, const ShardSpec* spec) {
  if (codes.scalar_type() == dtype_of_codes(rule.traits.contents[slot]) && scales.defined() &&
      own_scales(scales, codes, spec).defined()) {
    return {};
  }
  return c10::str("has 8-bit codes for '", rule.traits.state[slot], "' whose dtype or scales do ",
                  "not fit, or whose blocks this sharding would split");
}

codec::Coding coding_of(const Plan& plan, const Entry& entry, double step) {
  const at::Tensor& param = *entry.param;
  if (!plan.is_small() || param.numel() == 0) {
    return {};
  }
  const bool is_coded =
      std::ranges::any_of(entry.codes, [](auto& each) { return each->defined(); });
  const auto number = static_cast<uint32_t>(static_cast<uint64_t>(step));
  codec::Coding coding{
      .rounds_weights = plan.stochastic_rounding && param.scalar_type() == at::kBFloat16,
      .rounds_state = std::ranges::any_of(
          entry.state,
          [](auto& each) { return each->defined() && each->dtype() == at::kBFloat16; }),
      .key = codec::mixed(codec::mixed(number) + static_cast<uint32_t>(entry.position)),
      .row_size = row_size_of(param.sizes()),
      .row_stride = row_size_of(full_shape(param, entry.spec))};
  coding.is_on = is_coded || coding.rounds_weights || coding.rounds_state;
  if (entry.spec != nullptr && param.dim() > 0) {
    const Box box = entry.spec->box();
    coding.first_index = box.offsets[0] * coding.row_stride;
    coding.first_index += param.dim() > 1 ? box.offsets[1] * (coding.row_size / param.size(1)) : 0;
  }
  if (!is_coded && coding.row_size == coding.row_stride) {
    coding.row_size = param.numel();  // one long row is faster than many short ones
  }
  return coding;
}

}  // namespace shardine::detail
