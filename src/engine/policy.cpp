#include "engine/policy.h"

#include "base/text.h"
#include "comm/sum.h"
#include "device/streams.h"

#include <array>

namespace shardine {
namespace {

constexpr std::array<std::string_view, 4> kStrategyNames{"ddp", "zero1", "zero2", "full"};

[[noreturn]] void refuse_option(const auto&... why) {
  throw std::invalid_argument(detail::error_text("shard", why...));
}

}  // namespace

Strategy strategy_named(std::string_view name) {
  const auto* found = std::ranges::find(kStrategyNames, name);
  if (found == kStrategyNames.end()) {
    refuse_option("unknown strategy '", name,
                  "'. Choose 'ddp', 'zero1', 'zero2' or 'full'; with a ",
                  "2-D mesh, each of the last three is hybrid.");
  }
  return static_cast<Strategy>(found - kStrategyNames.begin());
}

std::string_view name_of(Strategy strategy) {
  if (static_cast<size_t>(strategy) >= kStrategyNames.size()) {
    refuse_option("unknown strategy ", static_cast<int>(strategy), ".");
  }
  return kStrategyNames[static_cast<size_t>(strategy)];
}

namespace detail {
namespace {

RankMesh checked_mesh(const ShardOptions& options, const RankMesh& order) {
  const int ranks = order.size();
  const auto [replicas, shards] = options.mesh.value_or(Mesh{.replicas = 1, .shards = ranks});
  if (replicas < 1 || shards < 1 || int64_t{replicas} * shards != ranks) {
    refuse_option("a mesh of ", replicas, " replicas x ", shards, " shards does not match the ",
                  ranks, " ranks of the group. Their product must be ", ranks, ".");
  }
  return order.with_shards(options.strategy == Strategy::kDdp ? 1 : shards);
}

std::optional<int> checked_reshard(const ShardOptions& options, int shards) {
  const std::string_view strategy = name_of(options.strategy);
  const auto& value = options.reshard_after_forward;
  if (options.strategy != Strategy::kFull) {
    if (value != ReshardAfterForward() && value != ReshardAfterForward(false)) {
      refuse_option("the strategy '", strategy, "' keeps the weights unsharded, so ",
                    "reshard_after_forward cannot free them. Leave it out, or choose 'full'.");
    }
    return 1;
  }
  if (const int* number = std::get_if<int>(&value)) {
    if (*number < 1 || shards % *number != 0) {
      refuse_option("a number for reshard_after_forward must divide the ", shards,
                    " ranks that a weight is sharded over, got ", *number, ".");
    }
    return *number;
  }
  const bool* flag = std::get_if<bool>(&value);
  return flag != nullptr ? std::optional(*flag ? shards : 1) : std::nullopt;
}

void check_dtype(const char* name, const std::optional<c10::ScalarType>& dtype) {
  if (dtype && !(c10::isFloatingType(*dtype) && can_sum(*dtype))) {
    refuse_option(name, " must be fp32, fp64, bf16 or fp16, got ", *dtype, ".");
  }
}

std::string or_unset(const auto& value) { return value ? c10::str(*value) : "unset"; }

}  // namespace

Policy::Policy(const ShardOptions& options, const RankMesh& ranks)
    : strategy(options.strategy),
      mesh(checked_mesh(options, ranks)),
      shards_after_forward(checked_reshard(options, mesh.shards())),
      precision(options.mp_policy),
      offload(options.offload_policy),
      device(resolve_device(options.device)) {
  check_dtype("param_dtype", precision.param_dtype);
  check_dtype("reduce_dtype", precision.reduce_dtype);
  check_dtype("output_dtype", precision.output_dtype);
}

std::string Policy::text() const {
  const auto after_forward = [&] {
    if (shards_after_forward == 1 || shards_after_forward == mesh.shards()) {
      return std::string(shards_after_forward == 1 ? "false" : "true");
    }
    return or_unset(shards_after_forward);
  };
  return c10::str("strategy=", name_of(strategy), "\na mesh with shards=", mesh.shards(),
                  "\na mesh with the order of ranks ", c10::Join(", ", mesh.ranks()),
                  "\nreshard_after_forward=", after_forward(),
                  "\nparam_dtype=", or_unset(precision.param_dtype),
                  "\nreduce_dtype=", or_unset(precision.reduce_dtype),
                  "\noutput_dtype=", or_unset(precision.output_dtype),
                  "\ncast_forward_inputs=", precision.cast_forward_inputs ? "true" : "false",
                  "\noffload=", offload ? "on" : "off", "\ndevice=", device.type(), "\n",
                  dim == 0 ? "" : c10::str("the placement Shard(", dim, ")\n"));
}

Policy Policy::on_dim(int64_t wanted, const std::string& name, c10::IntArrayRef shape) const {
  const int64_t dims = std::max<int64_t>(std::ssize(shape), 1);
  if (wanted < -dims || wanted >= dims) {
    refuse_option("'", name, "' has the shape ", shape, ", so it cannot be sharded on dim ", wanted,
                  ". Choose a dimension from 0 to ", dims - 1, ".");
  }
  Policy policy = *this;
  policy.dim = (wanted + dims) % dims;
  return policy;
}

bool Policy::treats_weights_as(const Policy& other) const {
  return strategy == other.strategy && mesh == other.mesh && device == other.device &&
         offload.has_value() == other.offload.has_value() &&
         precision.param_dtype == other.precision.param_dtype &&
         precision.reduce_dtype == other.precision.reduce_dtype;
}

}  // namespace detail
}  // namespace shardine
