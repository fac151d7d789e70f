#include "checkpoint/format/crc.h"
#include "checkpoint/item.h"
#include "comm/exchanges.h"
#include "sharding/shard_spec.h"
#include "train/run_record.h"

#include <ATen/Context.h>

#include <iomanip>

namespace shardine {
namespace detail {
namespace {

struct ParityMessage {
  Parity parity;

  static auto fields(auto& self) {
    auto& [equal, step, parameter, difference, ddp, sharded] = self.parity;
    return std::tie(equal, step, parameter, difference, ddp.seconds_per_step, ddp.peak_bytes,
                    sharded.seconds_per_step, sharded.peak_bytes);
  }
};

Parity::Cost cost_of(const RunRecord& record) {
  std::vector<double> seconds(record.seconds.begin() + (record.seconds.size() > 1 ? 1 : 0),
                              record.seconds.end());
  std::ranges::sort(seconds);
  return {seconds[seconds.size() / 2], record.peak_bytes};
}

/// NaN wins.
double larger(double first, double second) {
  return std::isnan(first) || first > second ? first : second;
}

RunRecord record_run(const Group& world, const CompareOptions& options, const ShardOptions& own,
                     const std::function<void(const ShardOptions&, const Observer&)>& run) {
  const int shards = options.shard.mesh ? options.shard.mesh->shards : world.size();
  world.barrier();
  Recorder recorder;
  at::manual_seed(options.seed);
  run(own, [&, is_first = true](const ShardedModel& model) mutable {
    std::vector<std::pair<std::string, at::Tensor>> rows;
    for (const auto& [name, shard] : model.named_parameters()) {
      const at::Tensor local = shard.local().detach();
      rows.emplace_back(name, shard.spec().is_replicated()
                                  ? ShardSpec(shard.shape(), {world, shards}).shard_of(local)
                                  : local);
    }
    recorder.observe(rows);
    if (std::exchange(is_first, false)) {
      at::manual_seed(options.seed + 1 + world.rank());
    }
  });
  return recorder.finish();
}

}  // namespace

void Recorder::observe(const std::vector<std::pair<std::string, at::Tensor>>& rows) {
  if (!record_.checksums.empty()) {
    record_.seconds.push_back(std::chrono::duration<double>(Clock::now() - resumed_at_).count());
  }
  record_.peak_bytes = memory_.read();
  record_.names.clear();
  record_.weights.clear();
  std::vector<uint32_t>& checksums = record_.checksums.emplace_back();
  for (const auto& [name, tensor] : rows) {
    record_.names.push_back(name);
    record_.weights.push_back(tensor);
    checksums.push_back(crc32c(bytes_in(plain_on_host(tensor))));
  }
  resumed_at_ = Clock::now();
}

RunRecord Recorder::finish() {
  std::ranges::transform(record_.weights, record_.weights.begin(), host_copy);
  return std::move(record_);
}

Parity parity_of(const RunRecord& ddp, const RunRecord& sharded) {
  if (ddp.seconds.empty() || ddp.seconds.size() != sharded.seconds.size() ||
      ddp.names != sharded.names) {
    throw Error(error_text(
        "compare", "the two runs took ", ddp.seconds.size(), " and ", sharded.seconds.size(),
        " steps, with ", ddp.names.size(), " and ", sharded.names.size(), " parameters. ",
        "They must have the same model and steps, and mark the end of each step."));
  }
  Parity parity{.ddp = cost_of(ddp), .sharded = cost_of(sharded)};
  const auto differ_at = [&](size_t step, size_t parameter) {
    if (std::exchange(parity.equal, false)) {
      parity.first_step = step;
      parity.first_parameter = ddp.names[parameter];
    }
  };
  for (size_t step = 0; step < ddp.checksums.size(); ++step) {
    const auto first = std::ranges::mismatch(ddp.checksums[step], sharded.checksums[step]).in1;
    if (first != ddp.checksums[step].end()) {
      differ_at(step, first - ddp.checksums[step].begin());
    }
  }
  for (size_t i = 0; i < ddp.weights.size(); ++i) {
    if (!ddp.weights[i].equal(sharded.weights[i])) {
      differ_at(ddp.seconds.size(), i);
      const at::ScalarType wide = ddp.weights[i].is_complex() ? at::kComplexDouble : at::kDouble;
      const at::Tensor gap = ddp.weights[i].to(wide).sub(sharded.weights[i].to(wide));
      parity.max_difference = larger(gap.abs().max().item<double>(), parity.max_difference);
    }
  }
  return parity;
}

Parity parity_of(const std::vector<Parity>& ranks, const std::vector<std::string>& names) {
  const auto position = [&](const Parity& parity) {
    return std::pair(parity.first_step, std::ranges::find(names, parity.first_parameter));
  };
  Parity all;
  for (const Parity& own : ranks) {
    if (!own.equal && (std::exchange(all.equal, false) || position(own) < position(all))) {
      all.first_step = own.first_step;
      all.first_parameter = own.first_parameter;
    }
    all.max_difference = larger(own.max_difference, all.max_difference);
    for (const auto cost : {&Parity::ddp, &Parity::sharded}) {
      (all.*cost).seconds_per_step =
          std::max((all.*cost).seconds_per_step, (own.*cost).seconds_per_step);
      (all.*cost).peak_bytes += (own.*cost).peak_bytes;
    }
  }
  return all;
}

Parity compare_runs(const Group& world, const CompareOptions& options,
                    const std::function<void(const ShardOptions&, const Observer&)>& run) {
  ShardOptions replicated = options.shard;
  replicated.strategy = Strategy::kDdp;
  replicated.reshard_after_forward = {};
  // The sharded run first, which checks the options.
  const RunRecord sharded = record_run(world, options, options.shard, run);
  const RunRecord ddp = record_run(world, options, replicated, run);
  const Site site{"compare", "the comparison of two runs"};
  Parity own;
  world.communicator().prepare(site, [&] { own = parity_of(ddp, sharded); });
  std::vector<Parity> ranks;
  for (const ParityMessage& theirs : world.communicator().agree(site, ParityMessage{own})) {
    ranks.push_back(theirs.parity);
  }
  return parity_of(ranks, ddp.names);
}

}  // namespace detail

std::ostream& operator<<(std::ostream& out, const Parity& parity) {
  std::ostringstream text;
  if (parity.equal) {
    text << "The parameters are equal after every step.";
  } else {
    text << "The parameters first differ at step " << parity.first_step.value_or(0) << ", in '"
         << detail::printable(parity.first_parameter) << "'. They end up to "
         << std::setprecision(3) << parity.max_difference << " apart.";
  }
  for (const auto& [name, cost] :
       {std::pair("DDP", parity.ddp), std::pair("sharded", parity.sharded)}) {
    text << '\n'
         << std::left << std::setw(8) << name << std::right << std::fixed << std::setprecision(1)
         << std::setw(9) << cost.seconds_per_step * 1e3 << " ms a step" << std::setw(9)
         << cost.peak_bytes / 1e6 << " MB at the peak";
  }
  return out << text.str();
}

}  // namespace shardine
